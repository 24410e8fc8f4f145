"""Modules: parameters and a call."""
