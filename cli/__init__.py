"""The `splitserve` command. Each command imports what it needs when it runs."""
