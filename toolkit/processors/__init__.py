"""Processors, which read one kind of input and turn it into a model's tensors."""
