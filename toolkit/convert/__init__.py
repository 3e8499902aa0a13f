"""Importing and exporting models, with one package for each source framework."""
