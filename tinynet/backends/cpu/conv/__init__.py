"""Convolution, deconvolution and dense ops, and their weight gradients, as indirect GEMMs."""
