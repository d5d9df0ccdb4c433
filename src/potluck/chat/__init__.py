"""Chat templates, and the text of an answer."""
