"""Sampling, grouping and interpolation of batched clouds."""
