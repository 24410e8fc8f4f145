from octavo.hopper import exchange


def variants():
    return exchange.COUNT, exchange.NUMBER, exchange.PLACE, exchange.PACK
