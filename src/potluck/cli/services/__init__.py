"""A node that the system's service manager starts and keeps running."""
