"""Assembling a worker's process, on its first rank and on the others."""
