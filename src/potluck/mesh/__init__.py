"""Encrypted membership, messages and requests between the nodes that share one secret."""
