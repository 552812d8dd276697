"""Models to and from ONNX and ncnn files. Nothing here is imported until it is used."""
