"""Exporting Hugging Face checkpoints and importing torch files, in the torch build."""
