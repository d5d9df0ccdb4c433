"""Stages on libllama, and the devices that they run on."""
