"""Readers of sound: decoding files, and listing recordings with their transcripts."""
