"""Code that routers and workers share, such as settings and validation. It imports no torch."""
