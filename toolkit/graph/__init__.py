"""Passes that read or rewrite an ONNX graph."""
