"""From a chat request to a prompt, and from the model's tokens to events.

`prompt.py` renders the model's template, and `grammar.py` constrains the output where a request
needs it. `output_processor.py` parses the output, with the tool-call formats in `formats/`.
"""
