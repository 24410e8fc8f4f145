"""Scaled, masked and causal softmax."""
