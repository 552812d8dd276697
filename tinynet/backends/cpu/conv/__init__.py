"""Linear ops, their weight gradients and pooling, as indirect GEMMs."""
