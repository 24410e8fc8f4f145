from octavo.cli.bench import sharing


def variants():
    yield sharing.OCCUPY
