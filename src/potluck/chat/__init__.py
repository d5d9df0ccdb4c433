"""From a request to a prompt (`prompt.py`), and from tokens to events (`answer.py`)."""
