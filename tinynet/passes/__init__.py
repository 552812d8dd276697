"""`Program`, and the graph passes that all back ends share.

Each pass's module opens with its input, its output, the invariant that it keeps and the name of its method.
"""
