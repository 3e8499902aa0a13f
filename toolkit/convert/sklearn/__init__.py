"""Turning scikit-learn estimators into Bundles and ONNX. This runs in the sklearn build."""
