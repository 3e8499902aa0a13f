"""ONNX converters for the kinds of estimator that need their own."""
