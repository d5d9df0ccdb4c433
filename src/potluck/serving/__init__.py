"""A request's life on the node that its client talks to."""
