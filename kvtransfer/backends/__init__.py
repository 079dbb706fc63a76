"""The transports that move the bytes, in order of preference: NIXL, UCXX and gRPC.

NIXL needs a one-sided path, and UCXX its extra on both workers. Under `cluster_tls` with no
`trusted_fabric`, only gRPC is used.
"""
