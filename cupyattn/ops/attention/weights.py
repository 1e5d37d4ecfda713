"""The weights of attention, and their sums over the queries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...core.arrays import Array
from ...core.views import View, sum_dtype
from ...cpu.attention import weights as cpu
from ...cuda.attention import weights as cuda
from ...runtime.call import Call
from ...runtime.entry import run
from ...runtime.registry import Arrays, Autocast, Op
from ..no_gradient import refused_when_asked
from ..sequences import Form
from ..summation import clear
from .mods import run_with_functions
from .options import AttentionOptions, Window, number_or_array
from .plan import Attention


def attention_weights(
    q: Array,
    k: Array,
    *,
    kv_lens: Array | None = None,
    layout: str = "shd",
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    bias: Array | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask: Array | None = None,
    mask_mod: Callable[..., Any] | None = None,
    causal: bool = False,
    window: Window | None = None,
    sinks: Array | None = None,
    k_scale: Any = None,
) -> Array:
    """The matrix ``softmax(scale * q @ k.T)`` of each head, which `attention` never stores.

    Hidden keys get 0. A row sums to 1, less its sink's share, or to 0 if it sees no key. Tensors may require
    a gradient, but asking the result for one raises a ``RuntimeError``.

    Parameters
    ----------
    q : array, shape (..., Lq, H, D)
    k : array, shape (..., Lk, Hkv, D)
        Of `q`'s dtype, or float8 (e4m3) with `k_scale`.

    Returns
    -------
    array, shape (..., H, Lq, Lk)
        Of `q`'s kind and dtype, in either layout. Two 2-D arrays give ``(Lq, Lk)``.

    See Also
    --------
    attention : Describes the keyword options.
    key_mass : The sum over the queries, without the matrix.

    Examples
    --------
    >>> q = k = np.zeros((2, 1))
    >>> ca.attention_weights(q, k, causal=True)
    array([[1. , 0. ],
           [0.5, 0.5]])
    """
    arrays = {"q": q, "k": k, "kv_lens": kv_lens}
    arrays.update(alibi_slopes=alibi_slopes, bias=bias, mask=mask, sinks=sinks)
    form = Form(layout=layout, keys_only=True).checked()
    options = AttentionOptions(form, scale, softcap, causal, window)
    return _run(ATTENTION_WEIGHTS, arrays, options, k_scale, score_mod, mask_mod)


def key_mass(
    q: Array,
    k: Array,
    *,
    kv_lens: Array | None = None,
    layout: str = "shd",
    page_table: Array | None = None,
    q_offsets: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    bias: Array | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask: Array | None = None,
    mask_mod: Callable[..., Any] | None = None,
    causal: bool = False,
    window: Window | None = None,
    sinks: Array | None = None,
    k_scale: Any = None,
) -> Array:
    """How much attention each key gets: its weights, summed over the queries, as cache eviction needs them.

    It stores no weights, and repeats bit for bit. Hidden keys and unused slots get 0. Tensors may require a
    gradient, but asking the result for one raises a ``RuntimeError``.

    Parameters
    ----------
    q : array, shape (..., Lq, H, D)
        With a `page_table`, ``(B, Lq, H, D)``, or ``(Tq, H, D)`` with `q_offsets`.
    k : array, shape (..., Lk, Hkv, D)
        With a `page_table` it is the cache, ``(pages, page_size, Hkv, D)``. Of `q`'s dtype, or float8 (e4m3)
        with `k_scale`.
    kv_lens : int array or list, optional
        Each sequence's number of keys. A `page_table` needs it.
    page_table : int array or list, shape (B, max_pages), optional
    q_offsets : int array or list, shape (B + 1,), optional
        With a `page_table`: sequence ``b`` has the queries ``q_offsets[b]:q_offsets[b + 1]``.

    Returns
    -------
    array, shape (..., H, Lk), or (B, H, max_pages * page_size) with a `page_table`
        By the key's position in its sequence, in float32 (float64 for float64). Two 2-D arrays give
        ``(Lk,)``.

    See Also
    --------
    attention : Describes the keyword options.
    paged_attention : Describes the cache.

    Examples
    --------
    >>> q = k = np.zeros((2, 1))
    >>> ca.key_mass(q, k, causal=True)
    array([1.5, 0.5])
    """
    form = Form(layout=layout, keys_only=True).checked()
    if page_table is None and q_offsets is not None:
        raise ValueError("q_offsets was given without page_table, but packed queries need a paged cache.")
    if page_table is not None:
        if layout != "shd":
            raise ValueError(f"layout is {layout!r}, but with a page_table it must be 'shd'.")
        if kv_lens is None:
            raise TypeError("kv_lens is None, but with a page_table it must give each sequence's length.")
        form = Form("paged", packed=q_offsets is not None, keys_only=True)
    arrays = {"q": q, "k": k, "kv_lens": kv_lens, "page_table": page_table, "q_offsets": q_offsets}
    arrays.update(alibi_slopes=alibi_slopes, bias=bias, mask=mask, sinks=sinks)
    options = AttentionOptions(form, scale, softcap, causal, window)
    return _run(KEY_MASS, arrays, options, k_scale, score_mod, mask_mod)


def _run(
    op: Op, arrays: Arrays, options: AttentionOptions, k_scale: Any, score_mod: Any, mask_mod: Any
) -> Array:
    if k_scale is not None:
        options = options._replace(k_scale=number_or_array(arrays, "k_scale", k_scale))
    if score_mod is None and mask_mod is None:
        return run(op, arrays, options)
    return run_with_functions(op, arrays, options, score_mod, mask_mod)


def plan_attention_weights(call: Call, options: AttentionOptions) -> View:
    attention = Attention(call, options)
    result, weights = _result(attention, (attention.batch.q_rows,), attention.q.dtype)
    _compute(attention, weights, cpu.write_weights, cuda.write_weights)
    return result


def plan_key_mass(call: Call, options: AttentionOptions) -> View:
    attention = Attention(call, options)
    result, mass = _result(attention, (), sum_dtype(attention.q.dtype))
    if attention.batch.q_rows == 0:
        return clear(call, result)
    _compute(attention, mass, cpu.write_mass, cuda.write_mass)
    return result


def _result(attention: Attention, queries: tuple[int, ...], dtype: Any) -> tuple[View, View]:
    """As the caller sees it, and with the axis of heads that 2-D arguments lack."""
    rest = (*queries, attention.batch.capacity)
    if attention.lse_axes.absent is not None:
        result = attention.call.empty("result", rest, dtype)
        return result, result.expand_dims(0)
    result = attention.call.empty("result", (*attention.sequences, attention.heads, *rest), dtype)
    return result, result


def _compute(attention: Attention, result: View, on_host: Any, on_gpu: Any) -> None:
    if attention.call.computes and result.size:
        no_output = {"out": attention.q.narrow(-1, 0, 0)}
        for problem, part in attention.problems(no_output, {}, {"result": result}):
            attention.call.compute(on_host, on_gpu, problem, part["result"])


_FLOATS = "q", "k", "bias", "sinks", "alibi_slopes", "k_scale", "score_mod", "mask_mod"
ATTENTION_WEIGHTS, KEY_MASS = (
    Op(name, planner, AttentionOptions, refused_when_asked(name, _FLOATS), Autocast(("q", "k"), "lower"))
    for name, planner in (("attention_weights", plan_attention_weights), ("key_mass", plan_key_mass))
)
