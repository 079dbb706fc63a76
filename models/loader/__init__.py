"""Building a model, its adapters and its new weights from files."""
