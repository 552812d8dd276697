"""Models to and from ONNX and ncnn files. The modules of this package are imported only when they are used."""
