"""Top-k routing, and what keeps its experts evenly loaded."""
