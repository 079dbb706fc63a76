"""A worker's control calls."""
