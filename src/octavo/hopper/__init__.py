"""The Hopper backend: kernels and their launch sequences, on raw pointers. It is private, and imports no framework."""

__all__: list[str] = []
