"""Moving KV between workers: a *destination* pulls blocks from the pool of a *source*.

layout/ plans which bytes move, backends/ moves them, and transports.py picks a backend for each
pair of workers. Messages and public fields call the two sides reader and owner.
"""
