"""Readers that turn each format of table, on disk or in memory, into Tables."""
