"""A stage's process, and the node's side of it."""
