"""Loading, editing, running and saving ONNX graphs."""
