"""Attention and cache writes in Triton."""
