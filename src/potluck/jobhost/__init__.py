"""The node's side of training and evolution: it starts their processes and carries their post."""
