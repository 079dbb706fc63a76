"""The front door: text in and out, and the dispatch of each phase to a worker."""
