gemm = None


def refusal(*_):
    return None
