"""One job's life, written once for every backend."""
