"""What a load test sends, and what it records."""
