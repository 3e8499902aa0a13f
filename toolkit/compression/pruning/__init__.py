"""Structured pruning, and reducing a vision model's resolution or tokens."""
