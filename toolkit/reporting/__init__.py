"""Turning saved Results into a web page, a Markdown summary, a CSV table or a picture."""
