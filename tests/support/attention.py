"""Attention written out in fp64, a sequence at a time, and stand-ins on the CPU for PyTorch's GPU kernels."""

import contextlib
import itertools

import torch

from octavo.torch.ops.attention import api, flex


def dense(q, k, v, left=-1, right=-1, scale=None, mask=None, bias=None, slopes=None, sinks=None, cap=None):
    """One sequence, [S, heads, D], with mask and bias [heads, Sq, Sk]. Returns the output and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (scale or q.shape[2] ** -0.5)
    ahead = (torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))).to(q.device)
    if cap is not None:
        scores = cap * torch.tanh(scores / cap)
    if bias is not None:
        scores = scores + bias
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    terms = scores.exp() * ~(hidden if mask is None else hidden | mask)
    total = terms.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hij,jhd->ihd", terms / total.where(total > 0, 1), v), total[..., 0].log()


def exact(q, k, v, *, causal=False, window=(-1, -1), scale=None, mask=None, bias=None, alibi=None, sinks=None, **at):
    """What `attention` should give for bshd or thd inputs."""
    left, right = (-1 if side is None else side for side in window)
    if packed := at.get("layout") == "thd":
        q, k, v = q[None], k[None], v[None]
        bounds = [itertools.pairwise(at.get(name, at["cu_seqlens"]).tolist()) for name in ("", "kv_cu_seqlens")]
        parts = [(0, slice(*rows), slice(*keys)) for rows, keys in zip(*bounds, strict=True)]
    else:
        ends = [at.get("lengths"), at.get("kv_lengths", at.get("lengths"))]
        parts = [(b, *(slice(None if end is None else int(end[b])) for end in ends)) for b in range(len(q))]
    y = q.new_zeros(*q.shape[:3], v.shape[3])
    for b, rows, keys in parts:
        scores = len(q), q.shape[2], q.shape[1], k.shape[1]
        pairs = [None if x is None else x.expand(scores)[b, :, rows, keys] for x in (mask, bias)]
        operands = q[b, rows], k[b, keys], v[b, keys]
        y[b, rows] = dense(*operands, left, 0 if causal else right, scale, *pairs, alibi, sinks, at.get("softcap"))[0]
    return y[0] if packed else y


def _sequences(q, k, v, q_bounds, k_bounds, max_q, max_k, causal, left, right, used=None):
    """Yield each sequence's rows, keys and window, with the demands and quirks of the flash kernels."""
    for x in (q, k, v):
        assert x.dtype in (torch.bfloat16, torch.float16) and x.shape[2] == q.shape[2] <= 256
        assert x.stride(2) == 1 and not any(n % 8 for n in (x.shape[2], x.storage_offset(), *x.stride()[:2]))
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in (q_bounds, k_bounds, used) if x is not None)
    assert max_q > 1 or q_bounds.tolist() == list(range(len(q) + 1))
    left, right = -1 if left >= max_k else left, 0 if causal else -1 if right >= max_k else right
    right = max_k if right < 0 <= left else right
    pairs = zip(itertools.pairwise(q_bounds.tolist()), itertools.pairwise(k_bounds.tolist()), strict=True)
    for index, (rows, keys) in enumerate(pairs):
        if rows[1] - rows[0] <= max_q and keys[1] - keys[0] <= max_k:
            yield slice(*rows), slice(keys[0], keys[1] if used is None else keys[0] + int(used[index])), left, right


def _flash_forward(q, k, v, q_bounds, k_bounds, max_q, max_k, dropout, causal, debug, *, scale, **options):
    assert not dropout
    y, lse = torch.full_like(q, torch.nan), torch.full((q.shape[1], len(q)), torch.nan)
    window = options["window_size_left"], options["window_size_right"], options.get("seqused_k")
    for rows, keys, *reach in _sequences(q, k, v, q_bounds, k_bounds, max_q, max_k, causal, *window):
        y[rows], sums = dense(q[rows].double(), k[keys].double(), v[keys].double(), *reach, scale)
        lse[:, rows] = sums.where(sums > -torch.inf, torch.inf)
    return y, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), q.new_empty(0)


def _flash_backward(dy, q, k, v, y, lse, q_bounds, k_bounds, max_q, max_k, dropout, causal, *_, scale, **options):
    """From the saved output and log-sum-exp, as the kernel works."""
    assert lse.is_contiguous() and lse.dtype == torch.float32 and dy.storage_offset() % 8 == 0
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    window, sharing = (options["window_size_left"], options["window_size_right"]), q.shape[1] // k.shape[1]
    for rows, keys, left, right in _sequences(q, k, v, q_bounds, k_bounds, max_q, max_k, causal, *window):
        own, down, out = (x[rows].double().transpose(0, 1) for x in (q, dy, y))
        key, value = (x[keys].double().repeat_interleave(sharing, 1).transpose(0, 1) for x in (k, v))
        ahead = torch.arange(key.shape[1]) - torch.arange(own.shape[1])[:, None] - (key.shape[1] - own.shape[1])
        hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
        weights = (own @ key.mT * scale - lse[:, rows, None]).exp().masked_fill(hidden, 0)
        dscores = weights * (down @ value.mT - (down * out).sum(2, keepdim=True)) * scale
        dq[rows] = (dscores @ key).transpose(0, 1)
        for target, each in ((dk, dscores.mT @ own), (dv, weights.mT @ down)):
            target[keys] = each.unflatten(0, (-1, sharing)).sum(1).transpose(0, 1)
    return dq, dk, dv


def _flex_attention(q, k, v, amend, visits, scale, **_):
    """Visits only the listed blocks, as the kernel does."""
    index = torch.meshgrid(*(torch.arange(size) for size in (*q.shape[:3], k.shape[2])), indexing="ij")
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).double() for x in (k, v))
    seen = (
        visits.mask_mod(*index) & visits.to_dense().bool()[index[0], 0, index[2] // flex.BLOCK, index[3] // flex.BLOCK]
    )
    terms = amend(q.double() @ k.mT * scale, *index).exp() * seen
    total = terms.sum(3)
    safe = total.where(total > 0, 1)
    lse = safe.log().where(total > 0, -torch.inf).float()
    return (terms @ v / safe[..., None]).to(q.dtype), type("Extras", (), {"lse": lse})


@contextlib.contextmanager
def stand_ins(monkeypatch):
    """Send CPU tensors down the GPU's paths. Blocks are small, so that short sequences have several."""
    monkeypatch.setattr(api, "has_kernels", lambda device: True)
    monkeypatch.setattr(flex, "BLOCK", 8)
    monkeypatch.setattr(flex, "flex_attention", _flex_attention)
    monkeypatch.setattr(flex, "_compiled", lambda: flex._attend)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _flash_forward, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        yield
