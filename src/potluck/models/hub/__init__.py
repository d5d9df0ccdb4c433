"""Reading models from the Hugging Face hub."""
