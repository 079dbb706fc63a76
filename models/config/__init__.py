"""Describing a model from its files. Nothing here imports torch."""
