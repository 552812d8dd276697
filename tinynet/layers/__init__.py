"""Layers. Each holds its settings and variables, and has a `forward` that builds a graph of ops.

`base` defines `Layer`, `tracing` records calls of layers in a graph, and `network` turns such a graph into a layer.
`builtin` has what the built-in layers share, `table` has connection tables, and `catalog` imports every family of
layers. Each other module is one such family.
"""
