"""ONNX Runtime's Python API."""
