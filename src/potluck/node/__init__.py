"""The wiring: settings, lifecycle, child processes and the running ring."""
