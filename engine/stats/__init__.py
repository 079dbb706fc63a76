"""Statistics and profiles of steps."""
