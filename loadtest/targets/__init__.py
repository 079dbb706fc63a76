"""Clients for the servers under test."""
