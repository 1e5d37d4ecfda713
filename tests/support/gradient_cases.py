"""Runs a `Case` backward, and judges its gradients against float64 autograd.

Incoming gradients are random and strided, with NaN in their gaps and in the rows of no sequence.
"""

import functools
import math

import torch

import cupyattn as ca

from . import reference
from .cases import Case, check
from .functions import float_arrays
from .storage import place, store_packed, store_padded


def check_gradients(kind, *cases):
    """With respect to q, k, v, and a case's other float arrays. `return_lse` adds a gradient for `lse`."""
    check(kind, *cases, examine=examine_gradients)


def training_forms(**settings):
    """The part of `every_form` that has gradients. The first three take a bias and a mask."""
    return [
        Case("dense", [(200, 270)] * 2, **settings),
        Case("padded", [(150, keys) for keys in (300, 0, 101)], **settings),
        Case("dense", [(1, 140)] * 2, **settings),
        Case("ragged", [(1, 300), (200, 133), (0, 20), (3, 0), (70, 70)], **settings),
    ]


def _with_tables(arguments):
    """With the float arrays of the score function, under their keywords."""
    return arguments | float_arrays(arguments.get("score_mod"))


def _replaced(arguments, arrays):
    """With others in the place of some of `_with_tables(arguments)`."""
    tables = {name: arrays[name] for name in float_arrays(arguments.get("score_mod")) if name in arrays}
    others = {name: x for name, x in arrays.items() if name not in tables}
    return (
        arguments
        | others
        | ({"score_mod": functools.partial(arguments["score_mod"], **tables)} if tables else {})
    )


def differentiate(kind, function, arguments, wrt):
    """The result, and a pullback of tensors to tensors: by autograd for torch's kinds, else by `vjp`."""
    if kind.name.startswith("torch"):
        leaves = {name: _with_tables(arguments)[name].detach().requires_grad_() for name in wrt}
        result = kind.call(function, **_replaced(arguments, leaves))
        several = isinstance(result, tuple)

        def pullback(*incoming):
            return torch.autograd.grad(result, list(leaves.values()), incoming, retain_graph=True)

        return tuple(x.detach() for x in result) if several else result.detach(), pullback

    pullbacks = []

    def forward(**arrays):
        result, pullback = ca.vjp(function, **arrays, wrt=wrt)
        pullbacks.append(pullback)
        return result

    return kind.call(forward, **arguments), lambda *incoming: kind.call(pullbacks[0], *incoming)


def examine_gradients(kind, inputs):
    case = inputs.case
    wrt = [name for name in ("q", "k", "v", "bias", "sinks") if inputs.arguments.get(name) is not None]
    wrt += [
        *float_arrays(inputs.arguments.get("score_mod")),
        *["alibi_slopes"] * torch.is_tensor(inputs.arguments.get("alibi_slopes")),
    ]
    result, pullback = differentiate(kind, inputs.function, {**inputs.arguments, "out": None}, wrt)
    inputs.judge(result)

    shape = (*inputs.q.shape[:2], inputs.v.shape[-1])
    d_out = torch.randn(shape, device=inputs.device, dtype=case.dtype)
    d_lse = torch.randn(shape[:2], device=inputs.device).to(torch.promote_types(case.dtype, torch.float32))
    layout = "sliced" if case.layouts[3] == "plain" else case.layouts[3]
    filler = math.nan if case.poison else 0.0
    incoming = [place(_stored(inputs, "q", d_out, filler), layout, filler)[0]]
    if case.return_lse:
        incoming.append(place(_stored(inputs, "q", d_lse, filler), "spaced", filler)[0])

    # The second call is likely to get the first one's memory, so what it fails to write shows.
    first = [(x.clone(), x.fill_(math.nan))[0] for x in pullback(*incoming)]
    actual = pullback(*incoming)
    assert_gradients(inputs, dict(zip(wrt, actual, strict=True)), d_out, d_lse * case.return_lse)
    for name, a, b in zip(wrt, first, actual, strict=True):
        assert not case.invariant or torch.equal(a, b), f"d_{name} does not repeat bit for bit"


def assert_gradients(inputs, actual, d_out, d_lse):
    """The error is at most twice plain torch's, plus one rounding, plus what one of `out` and `lse` does.

    A backward pass that stores no weights has only those two, rounded. An error in `lse` scales a row's
    weights, and one in the row's `sum(d_out * out)` acts as a gradient for `lse` does.
    """
    dtype = inputs.case.dtype
    (out, lse), pullback = _reference(inputs, list(actual), torch.float64)
    exact = pullback(d_out, d_lse)
    plain = _reference(inputs, list(actual), dtype)[1](d_out, d_lse)
    slack = pullback(0 * d_out, reference.rounding(dtype) * (d_out * out).norm(dim=-1))
    largest_lse = max(lse.nan_to_num(neginf=0).abs().flatten().tolist(), default=0)
    lse_error = largest_lse * torch.finfo(d_lse.dtype).eps
    for name, gradient in actual.items():
        argument = _with_tables(inputs.arguments)[name]
        assert (gradient.shape, gradient.dtype) == (argument.shape, argument.dtype), f"d_{name}"
        if gradient.numel():
            rounding = max(reference.rounding(dtype), reference.rounding(gradient.dtype)) + lse_error
            allowed = 2 * (plain[name] - exact[name]).abs().max() + rounding * exact[name].abs().max()
            reference.assert_close(gradient, exact[name], allowed + slack[name].abs().max(), f"d_{name}")
    for name in set(actual) & set("qkv"):
        unused = _stored(inputs, name, torch.zeros_like(getattr(inputs, name)), 1).bool()
        assert not actual[name][unused].any(), f"d_{name} is not 0 in the padding"


def _reference(inputs, wrt, dtype):
    """The packed state, and a pullback from packed gradients to those of the arguments as they are stored."""
    given = {
        name: getattr(inputs, name) if name in "qkv" else _with_tables(inputs.arguments)[name] for name in wrt
    }
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in given.items()}
    rows = zip(*[leaves[n].split(inputs.q_lens if n == "q" else inputs.kv_lens) for n in "qkv"], strict=True)
    states = []
    for b, (q, k, v) in enumerate(rows):
        options = {**inputs.options, **inputs.per_sequence[b], "sinks": leaves.get("sinks")}
        options = _replaced(options, {name: leaves[name] for name in float_arrays(options.get("score_mod"))})
        if "alibi_slopes" in leaves:
            options["alibi_slopes"] = leaves["alibi_slopes"].expand(len(inputs.q_lens), -1)[b]
        if "bias" in leaves:
            bias = leaves["bias"].expand(len(inputs.q_lens), -1, -1, inputs.capacity)
            options["bias"] = bias[b, ..., : len(k)]
        states.append(reference.attention(q, k, v, **options, dtype=dtype))
    state = [torch.cat(parts) for parts in zip(*states, strict=True)]

    def pullback(*incoming):
        incoming = [x.to(dtype) for x in incoming]
        gradients = torch.autograd.grad(
            state, list(leaves.values()), incoming, retain_graph=True, materialize_grads=True
        )
        return {name: _stored(inputs, name, x.double(), 0) for name, x in zip(wrt, gradients, strict=True)}

    return [x.detach() for x in state], pullback


def _stored(inputs, name, packed, filler):
    """Packed rows, laid out as those of an argument are."""
    case, lengths = inputs.case, inputs.q_lens if name == "q" else inputs.kv_lens
    if name not in "qkv":
        return packed
    if case.form == "ragged":
        return store_packed(packed, lengths, case.spare_rows, filler)[0]
    return store_padded(packed, lengths, inputs.arguments[name].shape[1] - max(lengths), filler)
