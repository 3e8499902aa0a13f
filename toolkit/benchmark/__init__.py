"""Timing, and the checks that show whether a timing can be trusted."""
