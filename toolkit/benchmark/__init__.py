"""Timing models against each other, and load-testing a server."""
