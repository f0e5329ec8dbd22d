"""Prediction and evaluation, the same for a run folder and an ONNX file."""
