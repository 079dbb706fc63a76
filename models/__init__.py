"""One decoder built from parts, and the families that map onto it."""
