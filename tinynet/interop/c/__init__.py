"""Export as C99. `exporter` is the entry, `translate` and `writer` drive, and `kernels` lists the primitive ops."""
