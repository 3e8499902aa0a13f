"""Distillation: training a student, or what pruning has left, to match the source model."""
