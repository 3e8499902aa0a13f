"""Backends that compile the tree ensembles of an ONNX graph, and run the rest on NumPy."""
