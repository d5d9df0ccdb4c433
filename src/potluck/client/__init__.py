"""The Python API, `potluck.Client`, through which the commands also talk to a node."""
