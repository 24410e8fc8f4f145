import itertools

from octavo.hopper import few_rows


def variants():
    for choice in itertools.product((False, True), (False, True), (8, 16), few_rows.TILE_ROWS):
        yield few_rows.kernel(*choice)
