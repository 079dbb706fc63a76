"""Changing workers' roles as the load shifts."""
