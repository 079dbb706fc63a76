"""The transports that move the bytes: NIXL, UCXX and gRPC."""
