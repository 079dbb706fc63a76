"""Running transformers' own decoders on our paged cache."""
