"""Which workers there are, what they hold, and the connection to each."""
