"""JSON schemas of tools, as grammars can enforce them."""
