"""Low-precision matrix multiplication for training transformers. The PyTorch API is `octavo.torch`."""

from octavo.activations import Activation
from octavo.formats import Format
from octavo.recipes import Delayed, Recipe

__all__ = ["Activation", "Delayed", "Format", "Recipe"]
