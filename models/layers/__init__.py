"""The decoder and its layers. Only parallel.py adds anything for several ranks."""
