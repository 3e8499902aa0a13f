"""Saved Results -> a page, a summary, a table or a picture."""
