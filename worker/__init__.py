"""The process that hosts an engine, and serves both phases over gRPC."""
