"""Classical machine learning: the `ai.onnx.ml` domain."""

ML = "ai.onnx.ml"
