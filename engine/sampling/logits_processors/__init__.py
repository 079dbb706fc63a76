"""What changes a sequence's logits before it samples."""
