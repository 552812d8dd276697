"""Graph transformations and analyses that all back ends share, and the `Program` that they work on."""
