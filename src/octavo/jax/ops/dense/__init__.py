"""Dense and grouped linear layers."""
