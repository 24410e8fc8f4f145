"""TransformerEngine's JAX names. Nothing here needs PyTorch."""
