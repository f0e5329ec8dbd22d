"""Export to one self-contained ONNX file, in float or int8."""
