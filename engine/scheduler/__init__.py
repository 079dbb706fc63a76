"""Choosing each step's batch. Nothing here imports torch."""
