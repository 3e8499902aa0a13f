"""Checks that a backend gives the right answers, and that a caller's tensors fit."""
