"""One request's life on a worker."""
