"""Reading the model files of frameworks other than ONNX."""
