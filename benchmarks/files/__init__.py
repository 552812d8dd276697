"""Workloads that are model files, in ONNX's or ncnn's format. They only predict."""
