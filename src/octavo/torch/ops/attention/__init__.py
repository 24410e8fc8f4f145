"""Attention, its layouts and its caches."""
