"""How many chunks an exchange of tokens should have, by a model of their costs."""

import functools

from octavo.torch.distributed.parallel.routes import MAX_CHUNKS, ROOMY, even_rows, margin

# On an H100: the bytes a second of its links and of its memory, and the FLOP/s of the experts' whole forward.
_LINK, _MEMORY, _FLOPS = 360e9, 2.5e12, 7e14
# From when the sizes reach the host until it has launched a chunk's GEMMs.
_READ_SECONDS = 5e-4
# What a further chunk costs: its launches, and for each weight, the passes over it and over its gradient.
_CHUNK_SECONDS, _CHUNK_BYTES = 2e-4, 13
# The most that a roomy chunk may waste: of its rows, which travel, and of memory for its slots.
_SPARE_ROWS, _MARGIN = 1 / 8, 1 / 4


@functools.lru_cache(maxsize=64)
def best_chunks(tokens: int, top_k: int, hidden: int, experts: int, weights: int, ranks: int) -> int:
    """Return the number that should lose the least time, or `ROOMY`. `weights` counts all the experts' elements."""
    rows = even_rows(tokens, top_k, ranks)
    travelling = 6 * (ranks - 1) * rows * hidden / _LINK
    forward = 2 * tokens * top_k * weights / max(experts, 1) / _FLOPS
    cost = _CHUNK_SECONDS + _CHUNK_BYTES * weights / ranks / _MEMORY
    roomy = tokens - rows <= _SPARE_ROWS * tokens and margin(ranks, experts) <= _MARGIN

    def lost(chunks: int) -> float:
        idle = max(_READ_SECONDS - (forward / chunks if chunks > 1 or roomy else 0), 0)
        return travelling / chunks + idle + chunks * cost

    best = min(range(1, MAX_CHUNKS + 1), key=lost)
    return ROOMY if best == 1 and roomy else best
