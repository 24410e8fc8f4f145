"""What needs no framework."""

from octavo.compat.transformer_engine.common import recipe

__all__ = ["recipe"]
