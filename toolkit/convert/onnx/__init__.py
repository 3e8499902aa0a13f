"""Importing ONNX files."""
