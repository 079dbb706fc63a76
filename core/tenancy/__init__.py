"""Tenants, and dividing scarce things fairly among them."""
