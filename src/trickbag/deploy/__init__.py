"""One self-contained ONNX file: writing it, making it int8, and running it without PyTorch."""
