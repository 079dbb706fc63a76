"""Vision towers, with their image processors. Each runs transformers' own modules."""
