"""A seeded run of real processes under faults, which checks that no acknowledged job is lost.

python -m tests.faults.chaos --backend postgres --jobs 100000 --faults 100 --seed 1
"""
