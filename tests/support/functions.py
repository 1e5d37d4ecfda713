"""Score and mask functions for a `Case`, and a Hypothesis strategy that draws more.

A function's parameters after the indices are named after `ARRAYS`, from which `bind` makes them. Each is
written in torch's spelling, so that the reference can call it on tensors of indices.
"""

import functools
import inspect
import math

import torch
from hypothesis import strategies as st


def _documents(count, length):
    """Rising numbers, in runs of about 150 tokens."""
    return (torch.rand(count, length) < 1 / 150).cumsum(1).int()


# From the numbers of sequences and heads, and the greatest length. Queries may lie before position 0.
ARRAYS = {
    "document": lambda b, h, n: _documents(b, n),
    "prefix": lambda b, h, n: torch.randint(n // 2 + 1, (b,)),
    "noise": lambda b, h, n: torch.randint(-50, 50, (n,), dtype=torch.int16),
    "flags": lambda b, h, n: torch.rand(h, n) < 0.6,
    "temperature": lambda b, h, n: torch.tensor(0.8),
    "by_head": lambda b, h, n: torch.rand(h) + 0.5,
    "by_query": lambda b, h, n: torch.rand(b, n) + 0.5,
    "by_key": lambda b, h, n: torch.randn(b, h, n),
    "by_distance": lambda b, h, n: torch.randn(h, 2 * n),
    "by_bucket": lambda b, h, n: torch.randn(32, h),
    "by_pair": lambda b, h, n: torch.randn(n, n),
}


def bind(function, sequences, heads, length, device, dtype=torch.float32):
    """A partial with random arrays, of which the floats have `dtype`."""
    names = [name for name in inspect.signature(function).parameters if name in ARRAYS]
    arrays = {name: ARRAYS[name](sequences, heads, length).to(device) for name in names}
    return functools.partial(
        function, **{name: x.to(dtype) if x.is_floating_point() else x for name, x in arrays.items()}
    )


def float_arrays(function):
    """Those among the keywords of a partial, if it is one."""
    keywords = getattr(function, "keywords", {})
    return {name: x for name, x in keywords.items() if torch.is_tensor(x) and x.is_floating_point()}


def same_document(b, h, q_idx, kv_idx, document):
    return document[b, q_idx] == document[b, kv_idx]


def prefix_or_band(b, h, q_idx, kv_idx, prefix):
    return (kv_idx < prefix[b]) | ((q_idx - kv_idx).abs() < 40 * (h + 1))


def neighbourhood(b, h, q_idx, kv_idx):
    """In an image that is 48 tokens wide."""
    return ((q_idx // 48 - kv_idx // 48).abs() <= 3) & ((q_idx % 48 - kv_idx % 48).abs() <= 5)


def needles(b, h, q_idx, kv_idx):
    """So few pairs, with no pattern, that only a look at each pair finds a tile's."""
    return ((q_idx * 40503 + b) ^ (kv_idx * 30011 + h)) % 4099 == 0


def relative(score, b, h, q_idx, kv_idx, by_distance):
    return score * 0.75 + by_distance[h, q_idx - kv_idx]


def bucketed(score, b, h, q_idx, kv_idx, by_bucket):
    """Like T5's. No distance lies so near a bucket's edge that rounding could move it."""
    distance = (q_idx - kv_idx).abs()
    far = 8 + (torch.log2((distance + 0.5) / 8) * 2).to(torch.int32)
    bucket = torch.where(distance < 8, distance, far.clamp(max=15)) + 16 * (kv_idx > q_idx)
    return score + by_bucket[bucket, h]


def every_table(score, b, h, q_idx, kv_idx, temperature, by_head, by_query, by_key, by_distance, by_pair):
    scaled = score * temperature * by_head[h] * by_query[b, q_idx]
    both_ways = by_distance[h, q_idx - kv_idx] - 0.5 * by_distance[0][kv_idx - q_idx - 1]
    return scaled + by_key[b, h, kv_idx] + both_ways + by_pair[q_idx, kv_idx]


def hostile_ahead(score, b, h, q_idx, kv_idx, by_distance, by_head):
    """For causal attention. Later keys get NaN, NaN slopes and bad indices, and every third key -inf."""
    back = q_idx - kv_idx
    table = by_distance[h, torch.where(back >= 0, back, 2**30)]
    return torch.where(kv_idx % 3 == 1, -math.inf, score * torch.rsqrt(back + by_head[h]) + table)


# Random functions. Nothing jumps with a float, whose rounding would then decide the result.
_INTEGER_LEAVES = (
    *["q_idx", "kv_idx", "(q_idx - kv_idx)"] * 3,
    *("b", "h", "document[b, q_idx]", "document[b, kv_idx]", "prefix[b]", "noise[kv_idx].int()"),
)
_FLOAT_LEAVES = (
    *["score"] * 5,
    *("(temperature + 0 * score)", "by_head[h]", "by_query[b, q_idx]", "by_key[b, h, kv_idx]"),
    *("by_distance[h, q_idx - kv_idx]", "by_pair[q_idx, kv_idx]"),
)
_RULES = {  # I, B and F stand for expressions, N for a positive integer, S for a shift and X for a float
    "I": (
        *("(I + I)", "(I - I)", "(I * I)", "(I + N)", "(N - I)", "(I * -N)", "(I // N)", "(I // -N)"),
        *("(I % N)", "(I % -N)", "(I // (I % N + 1))", "(I % (I % N + 1))", "(-I)", "abs(I)", "I.sign()"),
        *("(I & I)", "(I | N)", "(I ^ I)", "(~I)", "(I << S)", "(I >> S)", "(I ** 2)", "I.long()", "B.int()"),
        *("torch.minimum(I, I)", "torch.maximum(I, I)", "I.clamp(-N, N)", "torch.where(B, I, I)"),
        "noise[I % 2 - I % len(noise)].int()",
    ),
    "B": (
        *("(I < I)", "(I <= I)", "(I > I)", "(I >= N)", "(I == I)", "(I != I)", "(abs(I) < N)"),
        *("(B & B)", "(B | B)", "(B | B)", "(B ^ B)", "(~B)", "torch.where(B, B, B)", "(B == B)"),
        *("torch.logical_or(B, I % 2)", "flags[h, I % flags.shape[1]]"),
    ),
    "F": (
        *("(F + F)", "(F - F)", "(F * X)", "(F * torch.sigmoid(F))", "(F / (2 + torch.cos(F)))", "(-F)"),
        *("(F + I % 9 * X)", "(F + by_bucket[I % 32, h])", "(F + torch.sin(F))", "torch.tanh(F)"),
        *(
            "torch.exp(-abs(F))",
            "torch.exp2(F.clamp(-2.0, 1.5))",
            "torch.log1p(F ** 2)",
            "torch.sqrt(1 + F ** 2)",
        ),
        *("torch.rsqrt(2 + F.sin())", "torch.log(1.5 + F.cos())", "torch.log2(1 + abs(F))"),
        *("((1 + F.sigmoid()) ** F.sin())", "torch.minimum(F, F)", "torch.maximum(F, F)"),
        *("torch.where(B, F, F)", "torch.where(B, F, X)"),
    ),
}
_LEAVES = {
    "I": st.sampled_from(_INTEGER_LEAVES),
    "B": st.sampled_from(
        ["(q_idx >= kv_idx)", "flags[h, kv_idx]", "(document[b, q_idx] == document[b, kv_idx])"]
    ),
    "F": st.sampled_from(_FLOAT_LEAVES),
    "N": st.one_of(st.integers(1, 9), st.integers(1, 300)).map(str),
    "S": st.integers(0, 7).map(str),
    "X": st.sampled_from(["0.25", "-0.5", "0.125", "1.5"]),
}


@st.composite
def _expression(draw, kind, depth, forced=True):
    if kind not in _RULES or depth == 0 or not (forced or draw(st.integers(0, 3))):
        return draw(_LEAVES[kind])
    rule = draw(st.sampled_from(_RULES[kind]))
    return "".join(draw(_expression(c, depth - 1, False)) if c in _LEAVES else c for c in rule)


class Written:
    """A function whose repr is its source, for the report of a failure."""

    def __init__(self, indices, expression):
        arrays = [name for name in ARRAYS if name in expression]
        self.source = f"lambda {', '.join([indices, *arrays])}: {expression}"
        self.function = eval(self.source, {"torch": torch})
        self.__signature__ = inspect.signature(self.function)

    def __call__(self, *indices, **arrays):
        return self.function(*indices, **arrays)

    def __repr__(self):
        return f"({self.source})"


def any_mask_mod(depth=4):
    return _expression("B", depth).map(functools.partial(Written, "b, h, q_idx, kv_idx"))


def any_score_mod(depth=3):
    expressions = _expression("F", depth).map("0.5 * score + {}".format)
    return expressions.map(functools.partial(Written, "score, b, h, q_idx, kv_idx"))
