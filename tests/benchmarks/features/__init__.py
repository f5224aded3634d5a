"""Timings of aqueue's own features.

A feature is an async generator under `@feature` that takes a `Bench` and yields `Figure`s. It
runs in a fresh process on an emptied backend.
"""
