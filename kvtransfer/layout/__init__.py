"""Which bytes a pull moves, and where to."""
