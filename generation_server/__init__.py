"""The generation phase: claiming a lease, pulling its KV, and decoding the rest."""
