"""Writing compute shaders in SPIR-V from Python. Nothing here knows about tensors or networks."""
