"""Adapters, as routers and workers both keep them. No torch."""
