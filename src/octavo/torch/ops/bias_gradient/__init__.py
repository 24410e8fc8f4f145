"""The gradient of a bias: sums of rows, dense or in groups."""
