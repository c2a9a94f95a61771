"""Writes bundles and their ONNX graphs."""
