"""The encoders that run before a decoder. Their code is that of transformers."""
