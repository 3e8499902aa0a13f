"""ONNX converters for each kind of step. `step_conversion` chooses among them."""
