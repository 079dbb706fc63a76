"""Reading bodies and writing replies, for every API."""
