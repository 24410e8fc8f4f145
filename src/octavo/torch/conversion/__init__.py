"""Turning the layers of an existing model into Octavo's."""
