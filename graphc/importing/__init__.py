"""What the importers of ONNX and PyTorch share."""
