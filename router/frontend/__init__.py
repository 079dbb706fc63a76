"""The one path behind every protocol: tokenize, validate, dispatch, detokenize."""
