"""The router: text in and out, and the dispatch of each phase to a worker."""
