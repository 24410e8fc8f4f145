"""How many chunks an exchange of tokens should have, by a model of their costs."""

import functools

from octavo.torch.distributed.parallel.routes import MAX_CHUNKS, ROOMY, even_rows, heavy_share, roomy_rows

# On an H100: the bytes a second of its links and of its memory, and the FLOP/s of the experts' whole forward.
_LINK, _MEMORY, _FLOPS = 360e9, 2.5e12, 7e14
# From when the sizes reach the host until it has launched a chunk's GEMMs.
_READ_SECONDS = 5e-4
# What a further chunk costs: its launches, and for each weight, the passes over it and over its gradient.
_CHUNK_SECONDS, _CHUNK_BYTES = 2e-4, 13
# A spare slot takes memory. It is priced at this share of the time that a used one takes.
_SPARE_PRICE = 1 / 2


@functools.lru_cache(maxsize=64)
def best_chunks(tokens: int, top_k: int, hidden: int, experts: int, weights: int, ranks: int) -> int:
    """Return the number that should lose the least time, or `ROOMY` for one. The experts have so many `weights`."""
    rows, for_a_byte = even_rows(tokens, top_k, ranks), (ranks - 1) * hidden / _LINK
    # Over both passes, an element takes six bytes of the link. One of padding takes a single byte.
    travelling, padding = 6 * rows * for_a_byte, (roomy_rows(tokens, top_k, ranks, experts) - rows) * for_a_byte
    forward = 2 * tokens * top_k * weights / max(experts, 1) / _FLOPS
    cost = _CHUNK_SECONDS + _CHUNK_BYTES * weights / ranks / _MEMORY
    spare = _SPARE_PRICE * forward * (ranks * heavy_share(ranks, experts) - 1)

    def lost(chunks: int) -> float:
        idle = max(_READ_SECONDS - forward / chunks, 0)
        return travelling / chunks + idle + chunks * cost + (padding + spare if chunks == 1 else 0)

    best = min(range(1, MAX_CHUNKS + 1), key=lost)
    return ROOMY if best == 1 else best
