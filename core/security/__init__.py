"""Keys, certificates and origin checks."""
