"""Low-precision matrix multiplication for training transformers. The PyTorch API is `octavo.torch`."""

from octavo.formats import Format
from octavo.recipes import Recipe

__all__ = ["Format", "Recipe"]
