"""Validating a `Request`. Each refusal names the field, the value and the limit."""
