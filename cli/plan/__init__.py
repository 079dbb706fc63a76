"""`splitserve plan`."""
