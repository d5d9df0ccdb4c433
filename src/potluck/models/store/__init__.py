"""The models that a node keeps on its disk."""
