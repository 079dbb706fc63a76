"""Formats that lay out a whole reply in regions: Harmony, and any `response_template`."""
