"""A worker's health, identity and cache events."""
