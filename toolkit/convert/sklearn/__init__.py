"""scikit-learn estimators -> Bundles and ONNX. This runs in the sklearn build."""
