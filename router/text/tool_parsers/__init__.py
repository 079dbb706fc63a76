"""Each model family's format of tool calls."""
