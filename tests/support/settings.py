"""A node's settings, read as `potluck up` reads them."""

from potluck.cli.flags import given_flags
from potluck.node.configuration import Configuration
from potluck.node.home import Home


def load_settings(config, flags):
    return Configuration(Home(config.parent, config), given_flags(flags)).load()
