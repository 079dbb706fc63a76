"""Updating a worker's weights, and releasing its memory."""
