"""RMSNorm of each head of q and k, with RoPE in the same pass."""
