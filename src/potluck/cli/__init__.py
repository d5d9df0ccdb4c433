"""The `potluck` command: one module a command, talking to a node over HTTP."""
