"""The few types that several folders share."""
