"""Importing and exporting ONNX models."""
