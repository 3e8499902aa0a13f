"""Checking an int8 model against float, and repairing it."""
