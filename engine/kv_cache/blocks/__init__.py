"""One pool of blocks, and the order in which it evicts them."""
