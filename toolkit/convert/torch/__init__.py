"""Exporting Hugging Face checkpoints and importing torch files, in the torch build."""

# The version of ONNX's operators that torch's exporters are asked for.
OPSET = 20
