"""What changes a sequence's logits before it samples. Each kind is a `Shaper`."""
