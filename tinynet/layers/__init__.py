"""Layers: settings and parameters, with a `forward` that builds ops."""
