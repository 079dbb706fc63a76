"""Images, sound and an encoder's text: from what a request brings to its place in the prompt."""
