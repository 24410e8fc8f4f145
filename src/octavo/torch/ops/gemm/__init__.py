"""Dense and grouped matrix products, without gradients."""
