"""The live page, health checks and metrics."""
