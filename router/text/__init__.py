"""Tokenizing prompts and chats, and turning output tokens into text, reasoning and tool calls."""
