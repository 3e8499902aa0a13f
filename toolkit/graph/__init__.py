"""Passes that read or rewrite an ONNX graph, built on onnx-ir.

A pass changes its model in place and returns how much it changed, unless it says that it returns a
new model. onnx-ir is slow to import, so only jobs import these modules, except for `onnx_files`,
`element_types` and `requirements`.
"""
