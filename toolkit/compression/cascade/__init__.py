"""Cascades: making early stages, and choosing which to use and when they answer."""
