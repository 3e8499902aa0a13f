"""Readers for each source of facts about a CPU: the running system, and captures of others."""
