"""`JobQueue`, jobs and references to them: a thin, typed face over the runtime."""
