"""The failed-jobs store: storage only."""
