"""Moves rows between token order and expert order."""
