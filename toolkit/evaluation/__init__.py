"""Comparing a model's outputs with those of its float form."""
