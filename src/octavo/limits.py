"""The largest inputs that the kernels take, in either framework."""

MAX_GROUPS = 4096
MAX_TOP_K = 256
# Leaves room below 2^31 to pad every group to a whole block.
MAX_DIMENSION = 2**31 - 2**20 - 1
