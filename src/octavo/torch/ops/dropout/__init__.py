"""Dropout with a mask of one bit an element."""
