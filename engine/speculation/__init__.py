"""Guessing a sequence's next tokens, and checking the guesses in one step."""
