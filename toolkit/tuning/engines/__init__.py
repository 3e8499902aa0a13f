"""Tuning the models that run on engines for speech and text generation."""
