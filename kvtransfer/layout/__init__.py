"""Which bytes a pull moves, and how a pool describes them."""
