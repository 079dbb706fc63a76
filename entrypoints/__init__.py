"""Assembling each kind of process from the packages below."""
