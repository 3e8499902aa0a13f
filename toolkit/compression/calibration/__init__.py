"""Calibration data, and the activations that a model computes from it."""
