"""Runtimes that bring their own decoding loop and model format, for speech and text generation."""
