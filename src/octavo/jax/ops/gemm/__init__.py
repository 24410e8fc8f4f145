"""Dense and grouped GEMMs."""
