quantize = None


def refusal(*_):
    return None
