"""Model names, the hub, the store, conversion and slicing."""
