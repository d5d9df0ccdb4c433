"""A node's wiring: its settings, home and hardware, its HTTP server, and how it is started."""
