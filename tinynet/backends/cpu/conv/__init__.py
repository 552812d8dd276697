"""Linear ops, their weight gradients and pooling, by indirect GEMMs, packed GEMMs and Winograd's algorithm."""
