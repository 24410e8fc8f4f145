"""What a recipe would cost a model in accuracy."""
