"""Codecs for `ContextPhaseParams`, for clients that drive the two phases."""
