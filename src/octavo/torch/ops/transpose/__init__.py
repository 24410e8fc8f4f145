"""Transposes of quantised data."""
