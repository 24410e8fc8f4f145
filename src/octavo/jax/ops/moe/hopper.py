forward = backward = None


def takes(*_):
    return False
