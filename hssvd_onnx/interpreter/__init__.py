"""ONNX graphs in PyTorch, for training and for the gradients that onnxruntime can't give."""
