"""Plumbing that the layers above share: URLs, deadlines, batching, threads."""
