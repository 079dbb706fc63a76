"""Other servers' settings, a table for each."""
