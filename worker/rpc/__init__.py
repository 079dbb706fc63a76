"""A worker's ports."""
