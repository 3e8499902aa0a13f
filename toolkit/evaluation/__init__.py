"""Scoring a model against labels or against a baseline's outputs, with intervals."""
