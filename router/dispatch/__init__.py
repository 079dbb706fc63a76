"""Placing a request on workers, and moving it when one is lost."""
