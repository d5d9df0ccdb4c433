"""Encrypted, mutually authenticated links between the members of a cluster."""
