"""Octavo with other libraries and their files. Import the one that you need."""
