"""The modules: TransformerEngine's parameters, and calls of `octavo.torch`."""
