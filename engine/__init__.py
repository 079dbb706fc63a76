"""Scheduling and running model steps over a paged KV pool. Nothing here touches a network."""
