"""Passes that turn a published ONNX graph into a float32 graph of a recent opset."""
