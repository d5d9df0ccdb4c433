"""What keeps the cluster's deployments running: state sync, coordination and inventory."""
