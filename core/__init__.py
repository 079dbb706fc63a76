"""What every part shares: settings, errors, validation, hashes. Nothing here imports torch."""
