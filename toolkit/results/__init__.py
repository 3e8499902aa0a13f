"""The Results that commands return, and reading those that were saved."""
