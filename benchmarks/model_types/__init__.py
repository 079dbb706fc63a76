"""Tries every decoder type that the installed transformers has, and writes the docs' table."""
