"""Describing KV pools, and moving bytes between them."""
