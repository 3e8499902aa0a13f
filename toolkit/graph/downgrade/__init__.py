"""Passes that rewrite a graph in an older opset, for older runtimes.

ONNX's own version converter cannot step down past most of the operators that exporters write.
"""
