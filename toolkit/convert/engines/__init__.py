"""Converting Hugging Face checkpoints to the engines' own formats, with their own converters."""
