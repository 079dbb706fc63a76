"""Accounting for KV blocks: who holds them, and which can be reused."""
