"""`splitserve bench`."""
