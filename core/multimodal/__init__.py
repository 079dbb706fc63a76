"""Reading images and audio, and placing them in a prompt."""
