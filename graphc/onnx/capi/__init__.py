"""Where code that was written for ONNX Runtime imports its exceptions from."""
