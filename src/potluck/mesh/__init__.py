"""Encrypted membership, messages and remote calls between the nodes that share one secret.

Start at `mesh.py`, the public interface. A message goes from there through `stream.py` (ordering
and resending) and `transport.py` (zenoh and TLS) as the frames of `protocol.py`, and comes back up
the same way. `runtime.py` wires together the parts that find peers and keep connections to them.
"""
