"""Layers that start with a norm."""
