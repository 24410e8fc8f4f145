from octavo.hopper import attention, attention8


def variants():
    yield attention.PLAN
    for dtype in ("bf16", "f16"):
        yield from (attention.means_kernel(dtype), attention.shares_kernel(dtype))
        yield from (
            attention8.tiles_kernel(dtype),
            attention8.forward_kernel(dtype),
            attention8.forward_kernel(dtype, True),
        )
        yield from (attention8.backward_kernel(dtype, owns_keys) for owns_keys in (False, True))
        for key, tiling in attention.TILINGS.items():
            yield attention.forward_kernel(dtype, key, tiling.forward, tiling.turns)
            if key[1] >= 128:
                yield attention.forward_kernel(dtype, key, tiling.forward, tiling.turns, True)
            yield from (attention.backward_kernel(dtype, key, stages, results) for results, stages in tiling.passes)
            if tiling.fused:
                yield attention.backward_kernel(dtype, key, tiling.fused, attention.DQ | attention.DK | attention.DV)
                yield attention.queries_kernel(dtype, key[0])
