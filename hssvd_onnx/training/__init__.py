"""Training the stored tensors of an ONNX graph. The only package that imports PyTorch."""
