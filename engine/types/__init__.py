"""The data that the engine's parts share."""
