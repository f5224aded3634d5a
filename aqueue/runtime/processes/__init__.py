"""`executor="process"`: handlers that run in child processes, which can be killed."""
