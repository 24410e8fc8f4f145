"""What the Triton kernels share. Only `devices` may be imported at start-up: the rest need Triton."""
