"""Low-precision matrix multiplication for training transformers. The PyTorch API is `octavo.torch`."""

from octavo.formats import Format
from octavo.recipes import Delayed, Recipe

__all__ = ["Delayed", "Format", "Recipe"]
