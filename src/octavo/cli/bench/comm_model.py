"""Projects a training step to many GPUs from one GPU's chunk times. It assumes this:

- The GPUs of a host share each layer, with sequence parallelism. Each further host is a replica, with its own tokens.
- By default a GPU moves 360 GB/s each way within its host, 80% of an H100's NVLink, and 40 GB/s between hosts, 80% of
  400 Gb/s.
- With a chunk's GEMM taking c and its journey t, a split op takes c + 7 max(c, t), two barriers, and the sum if it
  reduces. Operands travel in the recipe's format and terms in BF16. A GEMM and a journey do not slow each other.
- A weight gradient overlaps one more all-gather of its operand.
- Replicas all-reduce BF16 gradients round a ring once a step, during the last microbatch's backward pass.
- Only the linear layers' GEMMs count: no attention, norms, quantising, optimiser, host time or power limit.
"""

from collections.abc import Mapping

RANKS, REPLICAS, TOKENS, HIDDEN, LAYERS, MICROBATCHES = 8, 32, 16384, 8192, 32, 8
# One rank's weights [out, in], for 64 heads of 128 with 8 for keys and values, and an MLP 28,672 wide.
LINEARS = {"qkv": (1280, HIDDEN), "proj": (HIDDEN, 1024), "gate_up": (7168, HIDDEN), "down": (HIDDEN, 3584)}
_COLUMN_PARALLEL = "qkv", "gate_up"
_BYTES = {"fp8_block": 1 + 4 / 128, "fp8_row": 1 + 4 / HIDDEN, "none": 2}
_BARRIER_SECONDS = 10e-6


def project(seconds: Mapping[str, float], recipe: str, link: float, network: float) -> dict[str, float]:
    """Return the seconds of a step. `link` and `network` are one GPU's bytes a second, in each direction."""
    elements = TOKENS // RANKS * HIDDEN
    operand, partial = elements * _BYTES[recipe] / link, elements * 2 / link

    def fused(chunk: float, gathers: bool) -> float:
        rest = (RANKS - 1) * max(chunk, operand if gathers else partial)
        return chunk + rest + 2 * _BARRIER_SECONDS + (0 if gathers else seconds["sum"])

    forward = backward = alone = 0.0
    for name in LINEARS:
        fprop, dgrad, wgrad = [seconds[f"{name} {gemm}"] for gemm in ("fprop", "dgrad", "wgrad")]
        forward += fused(fprop, name in _COLUMN_PARALLEL)
        backward += fused(dgrad, name not in _COLUMN_PARALLEL) + max(wgrad, (RANKS - 1) * operand)
        alone += RANKS * (fprop + dgrad) + wgrad
    gradients = 2 * sum(n * k for n, k in LINEARS.values())
    exposed = max(2 * (REPLICAS - 1) / REPLICAS * gradients / network - backward, 0)
    step = LAYERS * MICROBATCHES * (forward + backward)
    return {
        "GEMMs alone": LAYERS * MICROBATCHES * alone,
        f"{RANKS} GPUs": step,
        f"{RANKS * REPLICAS} GPUs": step + LAYERS * exposed,
    }


def report(seconds: Mapping[str, float], recipe: str, link: float, network: float) -> dict[str, float]:
    print(f"\nMeasured, in us: a chunk of {TOKENS // RANKS} tokens forward and back, and the whole weight gradient")
    for name in LINEARS:
        print(f"  {name:<15}" + "".join(f"{seconds[f'{name} {g}'] * 1e6:9.1f}" for g in ("fprop", "dgrad", "wgrad")))
    print(f"  {f'sum of {RANKS} terms':<15}{seconds['sum'] * 1e6:9.1f}")
    print(f"\nA MODEL of a step, at {link / 1e9:g} GB/s within a host and {network / 1e9:g} GB/s between hosts")
    steps = project(seconds, recipe, link, network)
    for name, step in steps.items():
        print(f"  {name:<15}{step:9.3f} s")
    return steps
