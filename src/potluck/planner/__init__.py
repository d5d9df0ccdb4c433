"""A model's shape, devices and links in; a placement and its reasons out."""
