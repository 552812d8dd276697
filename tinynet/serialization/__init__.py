"""Model files: one safetensors file with the graph in its metadata. docs/files.md specifies the format.

`serialize` turns a model into a JSON document and arrays, `container` writes and reads those, and `deserialize` builds
a model from them, within `limits`. `model_file` joins these steps.
"""
