"""Models that wrap a text model, in their `text_config`, with towers for images or sound."""
