"""GGUF files, described as the folder of config and tokenizer that any other checkpoint has."""
