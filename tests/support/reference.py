"""Attention written out in torch, and the accuracy rule that every attention test applies."""

import functools
import math

import torch
from einops import einsum, rearrange

from .functions import float_arrays


def attention(
    q, k, v, *, scale=None, softcap=None, alibi_slopes=None, bias=None, mask=None, causal=False, window=None,
    sinks=None, listings=None, dropout=0.0, kept=None, score_mod=None, mask_mod=None, first_sequence=0,
    dtype=torch.float64,
):  # fmt: skip
    """`(out, lse)` for tensors with the axes (..., seq, heads, dim), every step computed in `dtype`.

    `listings` broadcasts to (..., heads, queries, keys), and says how many times each key counts.
    `kept` likewise says which weights `dropout` spares.
    """
    q, k, v = (x.to(dtype) for x in (q, k, v))
    q_len, kv_len, kv_heads = q.shape[-3], k.shape[-3], k.shape[-2]
    q = q.unflatten(-2, (kv_heads, q.shape[-2] // kv_heads))
    positions = torch.arange(kv_len - q_len, kv_len, device=q.device)
    ahead = torch.arange(kv_len, device=q.device) - positions[:, None]

    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = product(q, k, "... i h g d, ... j h d -> ... h g i j").flatten(-4, -3) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (rearrange(alibi_slopes.double(), "... h -> ... h 1 1") * ahead.abs()).to(dtype)
    if bias is not None:
        scores = scores + bias.to(dtype)
    visible = in_window(ahead, causal, window)
    visible = visible if mask is None else visible & mask
    if score_mod or mask_mod:
        shown = visible & (scores != -math.inf) & (True if listings is None else listings > 0)
        scores = apply_functions(scores, shown, score_mod, mask_mod, first_sequence)
    if listings is not None:
        scores = scores + listings.double().log().to(dtype)
    scores = torch.where(visible, scores, -math.inf)

    sinks = scores.new_full(scores.shape[-3:-2], -math.inf) if sinks is None else sinks.to(dtype)
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    empty = (scores == -math.inf).all(dim=-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)  # keeps NaN out of the weights, and out of their gradients
    weights = scores.softmax(dim=-1).masked_fill(empty, 0)[..., :-1]
    if kept is not None:
        weights = weights * kept / (1 - dropout)
    lse = scores.logsumexp(dim=-1, keepdim=True).masked_fill(empty, -math.inf)
    out = product(weights.unflatten(-3, q.shape[-3:-1]), v, "... h g i j, ... j h d -> ... i h g d")
    return out.flatten(-3, -2), rearrange(lse, "... h i 1 -> ... i h")


def product(a, b, pattern):
    """Torch sums half types in float32 and rounds once. Written out, that is many times faster on a CPU."""
    summed = a.dtype if a.is_cuda else torch.promote_types(a.dtype, torch.float32)
    return einsum(a.to(summed), b.to(summed), pattern).to(a.dtype)


def apply_functions(scores, visible, score_mod, mask_mod, first_sequence=0):
    """Calls the functions on lists of the visible pairs, in float32 or float64. The others get -inf."""
    *_, heads, q_len, kv_len = scores.shape
    flat = scores.reshape(math.prod(scores.shape[:-3]), heads, q_len, kv_len)
    pairs = visible.expand(scores.shape).reshape(flat.shape).nonzero()
    origins = torch.tensor([first_sequence, 0, kv_len - q_len, 0], device=scores.device)
    real, default = torch.promote_types(scores.dtype, torch.float32), torch.get_default_dtype()
    torch.set_default_dtype(real)
    try:
        if mask_mod:
            pairs = pairs[mask_mod(*(pairs + origins).int().unbind(1)).expand(len(pairs))]
        chosen = flat[pairs.unbind(1)]
        if score_mod:
            widened = {name: x.to(real) for name, x in float_arrays(score_mod).items()}
            chosen = functools.partial(score_mod, **widened)(
                chosen.to(real), *(pairs + origins).int().unbind(1)
            )
    finally:
        torch.set_default_dtype(default)
    return (
        torch.full_like(flat, -math.inf).index_put(pairs.unbind(1), chosen.to(flat.dtype)).view(scores.shape)
    )


def dropout_pattern(seed, rate, sequence, heads, q_len, kv_len):
    """The weights (heads, queries, keys) that one sequence keeps, in integers that never overflow."""

    def step(state, count):
        x = (state + 0x9E3779B97F4A7C15 * (count + 1)) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    first = step(seed, sequence)
    words = [divmod(step(first, h << 32 | i), 2**32) for h in range(heads) for i in range(q_len)]
    high, low = torch.tensor(words, dtype=torch.int64).reshape(heads, q_len, 1, 2).unbind(-1)
    x = (torch.arange(kv_len) * 0x9E3779B9 + low) % 2**32
    x = (x ^ x >> 16) * 0x21F0AAAD % 2**32 ^ high
    return (x ^ x >> 15) * 0x735A2D97 % 2**32 >= int(rate * 2**32)


def in_window(ahead, causal=False, window=None):
    """Whether a key that is `ahead` positions after a query is visible from it."""
    left, right = (math.inf if side is None else side for side in window or (None, None))
    return (ahead >= -left) & (ahead <= (0 if causal else right))


def rounding(dtype):
    """In float64 the exact result is plain torch's too, and carries the roundings of all its sums."""
    return torch.finfo(dtype).eps * (256 if dtype == torch.float64 else 1)


def assert_accurate(actual, exact, plain, what="out", axes=None, locate=None):
    """The error against `exact` is at most twice that of `plain`, torch's, plus one rounding.

    Infinities must match, and NaN never passes. `axes` and `locate` are as in `assert_close`.
    """
    assert actual.shape == exact.shape, f"{what} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}"
    if not actual.numel():
        return
    one_rounding = rounding(actual.dtype)
    actual, plain = actual.to(exact), plain.to(exact)
    finite = exact.isfinite()
    plain_error = torch.where(finite, plain - exact, 0).abs().max()
    assert plain_error.isfinite() and not exact.isnan().any(), f"the reference for {what} is not finite"
    allowed = 2 * plain_error + one_rounding * torch.where(finite, exact, 0).abs().max()
    assert_close(actual, exact, allowed, what, axes, locate)


def relative_rms(actual, exact):
    """The error's root mean square over that of the exact result, or 0 if there is no error."""
    error = (actual.double() - exact).norm().item()
    return error and error / exact.norm().item()


def assert_close(actual, expected, allowed, what="out", axes=None, locate=None):
    """`allowed` bounds the errors. In a report, `axes` names the axes and `locate(wrong)` adds a line."""
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}"
    allowed = torch.where(expected.isfinite(), allowed, 0)
    wrong = ~(((actual.double() - expected).abs() <= allowed) | (actual == expected))
    if wrong.any():
        text = report(wrong, actual, expected, f"{what} (allowed error {allowed.max():.3g})", axes)
        raise AssertionError(f"{text}\n  {locate(wrong.cpu())}" if locate else text)


def assert_attention(result, q, k, v, what="attention", **options):
    """`result`, an output or an `(out, lse)` pair, is accurate attention of these tensors."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    assert out.dtype == q.dtype
    exact = attention(q, k, v, **options)
    plain = attention(q, k, v, **options, dtype=q.dtype)
    assert_accurate(out, exact[0], plain[0], f"{what}: out")
    if lse is not None:
        assert lse.dtype == torch.promote_types(q.dtype, torch.float32)
        assert_accurate(lse, exact[1], plain[1], f"{what}: lse")


def report(wrong, actual, expected, what, axes=None):
    """Says where a result is wrong, axis by axis, which usually points at the tile or split to blame."""
    wrong, actual, expected = (x.detach().cpu() for x in (wrong, actual.double(), expected.double()))
    places = wrong.nonzero()
    errors = torch.where(wrong, actual - expected, 0).abs().nan_to_num(nan=0.0)
    worst = torch.unravel_index(errors.argmax(), wrong.shape) if errors.any() else places[0]
    lines = [
        f"{what}: {len(places)} of {wrong.numel()} are wrong, of which "
        f"{int(actual[wrong].isnan().sum())} are NaN and {int((actual[wrong] == 0).sum())} are 0"
    ]
    for label, place in (("first", places[0]), ("worst", worst)):
        at = tuple(map(int, place))
        lines.append(f"{label} at {at}: {actual[at]:.6g}, but should be {expected[at]:.6g}")
    for axis, length in enumerate(wrong.shape):
        name = axes[axis] if axes else f"axis {axis}"
        lines.append(f"{name} (of {length}): {runs(places[:, axis].unique().tolist())}")
    return "\n  ".join(lines)


def runs(numbers, most=12):
    """[0, 1, 2, 5] as "0-2, 5"."""
    present = set(numbers)
    firsts = [n for n in numbers if n - 1 not in present]
    lasts = [n for n in numbers if n + 1 not in present]
    pieces = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return ", ".join(pieces[:most]) + f" and {len(pieces) - most} more runs" * (len(pieces) > most)
