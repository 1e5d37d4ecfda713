"""The attention functions. They differ only in where a sequence's queries and keys are found."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from numpy import ndarray

from ...core.arrays import Array
from ...runtime.entry import run
from ...runtime.gradients import differentiable
from ..sequences import Form
from .gradients import ATTENTION
from .mods import run_with_functions
from .operands import SPARSE_NAMES
from .options import NO_DROPOUT, AttentionOptions, Window, number_or_array, one_seed, usual_options

_DENSE, _RAGGED, _TOKENS = Form("dense"), Form("packed", packed=True), Form("tokens")
_HEADS_FIRST = Form("dense", layout="hsd")
_PAGED, _PAGED_RAGGED = Form("paged"), Form("paged", packed=True)


@differentiable
def attention(
    q: Array,
    k: Array,
    v: Array,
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
    dropout: float = 0.0,
    seed: int | Array | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    precision: Literal["8bit"] | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Compute ``softmax(scale * q @ k.T) @ v`` for each head, without storing the scores.

    Query ``i`` sits at position ``p = Lk - Lq + i``, so the last query lines up with the last key. A query
    that sees no key gives 0, with an `lse` of ``-inf`` or its sink. The options act in the order listed.

    It is differentiable, through `vjp` or torch's autograd, in `q`, `k`, `v`, `alibi_slopes`, `bias`, `sinks`
    and the float arrays that `score_mod` reads.

    Parameters
    ----------
    q : array, shape (..., Lq, H, D)
        A CuPy or NumPy array, or a torch tensor. Leading axes broadcast, and a 2-D array is one head.
    k, v : array, shapes (..., Lk, Hkv, D) and (..., Lk, Hkv, Dv)
        `H` is a multiple of `Hkv`, and query head ``h`` reads KV head ``h // (H // Hkv)``.
    kv_lens : int array, shape (...), optional
        Each sequence's own `Lk`. Later keys are padding, and may hold anything.
    layout : {"shd", "hsd"}
        With "hsd", arrays are ``(..., heads, seq, dim)`` and `lse` is ``(..., heads, seq)``.
    scale : float, optional
        ``D ** -0.5`` by default.
    softcap : float, optional
        A score ``s`` becomes ``softcap * tanh(s / softcap)``.
    alibi_slopes : array, shape (H,) or (..., H), optional
        Subtracts ``slope * abs(p - j)`` from the score of key ``j``.
    bias : float array that broadcasts to (..., H, Lq, Lk), optional
        Added to the scores. It may hold ``-inf``.
    score_mod : function of (score, b, h, q_idx, kv_idx), optional
        Gives the new score of key ``kv_idx`` for the query at position ``q_idx = p``, in sequence ``b`` and
        query head ``h``. A score of ``-inf`` hides the key. It is called once, on symbolic values, and may
        use elementwise operations, Python numbers, and elements of arrays of `q`'s kind.
    mask : bool array that broadcasts to (..., H, Lq, Lk), optional
        True where a key is visible.
    mask_mod : function of (b, h, q_idx, kv_idx), optional
        Gives True where a key is visible. Like `score_mod`, it is compiled into the kernels.
    causal : bool
        Key ``j`` is visible if ``j <= p``.
    window : (left, right), optional
        Key ``j`` is visible if ``p - left <= j <= p + right``. None leaves a side open.
    sinks : array, shape (H,), optional
        Logits that join the softmax's denominator and `lse`, and have no value.
    dropout : float
        The share of weights to drop, here and in `varlen_attention`. The others are divided by
        ``1 - dropout``, and `lse` is unchanged.
    seed : int, or array of one int64, optional
        The same seed gives the same pattern, on any device. By default torch tensors follow
        ``torch.manual_seed``, and other arrays get a new pattern in each call. A CuPy graph repeats its
        pattern unless the seed is an array on the GPU, which can change between replays.
    q_scale, k_scale, v_scale : float, or array of shape (Hkv,) or (B, Hkv), optional
        For float8 (e4m3) arrays, which hold value / scale. `q`, `k` and `v` may all be float8, except in
        `sparse_attention`. So may a cache alone, in `paged_attention` and `token_attention`. No gradient.
    precision : {None, "8bit"}
        With "8bit", this function and `varlen_attention` quantise 16-bit inputs where that is faster. The
        relative RMS error is then about 0.04, and there is never a gradient.
    invariant : bool
        A row's bits depend on its own sequence alone: not on the batch, the paging, or whether it came in a
        prefill, a chunk or a decode step. Gradients repeat bit for bit.
    return_lse : bool
        Return ``(out, lse)``, an attention state for `merge_state`.
    out : array, optional
        Where the output goes. It must not overlap an input.

    Returns
    -------
    out : array, shape (..., Lq, H, Dv)
        Of the same kind and dtype as `q`. For a float8 `q` it is bfloat16, or float16 if `out` is.
    lse : array, shape (..., Lq, H)
        With ``return_lse=True``: the natural log of each softmax's denominator, in float32 (float64 for
        float64).

    Examples
    --------
    >>> q = k = np.zeros((3, 1))
    >>> ca.attention(q, k, np.array([[0.0], [2.0], [7.0]]), causal=True).ravel()
    array([0., 1., 3.])
    """
    form = _DENSE if layout == "shd" else _HEADS_FIRST if layout == "hsd" else Form(layout=layout).checked()
    arrays = {"q": q, "k": k, "v": v, "kv_lens": kv_lens}
    return _attend(
        arrays, form, scale, softcap, alibi_slopes, bias, score_mod, mask, mask_mod, causal, window, sinks,
        dropout, seed, q_scale, k_scale, v_scale, precision, invariant, return_lse, out,
    )  # fmt: skip


@differentiable
def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Array,
    kv_offsets: Array | None = None,
    *,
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
    dropout: float = 0.0,
    seed: int | Array | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    precision: Literal["8bit"] | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Attention over sequences of different lengths, packed end to end.

    Parameters
    ----------
    q : array, shape (Tq, H, D)
    k, v : array, shapes (Tk, Hkv, D) and (Tk, Hkv, Dv)
    q_offsets : int array or list, shape (B + 1,)
        Sequence ``b`` has the queries ``q_offsets[b]:q_offsets[b + 1]``. Rows of no sequence give 0.
    kv_offsets : int array or list, shape (B + 1,), optional
        Likewise for the keys; `q_offsets` by default.

    Returns
    -------
    out : array, shaped like `q` with `v`'s head dim
    lse : array, shape ``out.shape[:-1]``
        With ``return_lse=True``.

    See Also
    --------
    attention : Describes the keyword options.

    Examples
    --------
    >>> q = k = np.zeros((3, 1, 1))
    >>> v = np.array([0.0, 2.0, 7.0]).reshape(3, 1, 1)
    >>> ca.varlen_attention(q, k, v, [0, 2, 3]).ravel()
    array([1., 1., 7.])
    """
    if kv_offsets is q_offsets:  # the planner then knows that the lengths agree
        kv_offsets = None
    arrays = {"q": q, "k": k, "v": v, "q_offsets": q_offsets, "kv_offsets": kv_offsets}
    return _attend(
        arrays, _RAGGED, scale, softcap, alibi_slopes, bias, score_mod, mask, mask_mod, causal, window, sinks,
        dropout, seed, q_scale, k_scale, v_scale, precision, invariant, return_lse, out,
    )  # fmt: skip


def paged_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    page_table: Array,
    kv_lens: Array,
    *,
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
    dropout: float = 0.0,
    seed: int | Array | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    precision: Literal["8bit"] | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Attention over a paged cache: decode, chunked prefill, or a batch that mixes them.

    Parameters
    ----------
    q : array, shape (B, Lq, H, D), or (Tq, H, D) with `q_offsets`
        Each sequence's newest tokens.
    k_cache, v_cache : array, shapes (pages, page_size, Hkv, D) and (pages, page_size, Hkv, Dv)
        Of `q`'s dtype, or float8 (e4m3). Any page size works. Slots that are not in use may hold anything.
    page_table : int array or list, shape (B, max_pages)
        Key ``j`` of sequence ``b`` is at ``[page_table[b, j // page_size], j % page_size]``.
    kv_lens : int array or list, shape (B,)
        Each sequence's number of keys, those of the queries' own tokens included.
    q_offsets : int array or list, shape (B + 1,), optional
        Sequence ``b`` has the queries ``q_offsets[b]:q_offsets[b + 1]``.

    Returns
    -------
    out : array, shaped like `q` with `v`'s head dim
    lse : array, shape ``out.shape[:-1]``
        With ``return_lse=True``.

    See Also
    --------
    attention : Describes the keyword options.
    append_kv : Writes the new tokens' keys and values first.

    Examples
    --------
    >>> v_cache = np.arange(6.0).reshape(3, 2, 1, 1)
    >>> ca.paged_attention(np.zeros((1, 1, 1, 1)), v_cache, v_cache, [[2, 0]], [3]).ravel()
    array([3.])
    """
    form = _PAGED if q_offsets is None else _PAGED_RAGGED
    arrays = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "q_offsets": q_offsets,
    }
    return _attend(
        arrays, form, scale, softcap, alibi_slopes, bias, score_mod, mask, mask_mod, causal, window, sinks,
        dropout, seed, q_scale, k_scale, v_scale, precision, invariant, return_lse, out,
    )  # fmt: skip


def token_attention(
    q: Array,
    k: Array,
    v: Array,
    token_table: Array,
    kv_lens: Array,
    *,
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
    dropout: float = 0.0,
    seed: int | Array | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    precision: Literal["8bit"] | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Decode one token per sequence over keys scattered in a pool of slots.

    Parameters
    ----------
    q : array, shape (B, H, D)
    k, v : array, shapes (slots, Hkv, D) and (slots, Hkv, Dv)
        Of `q`'s dtype, or float8 (e4m3).
    token_table : int array or list, shape (B, max_len)
        Each sequence's slots, from column 0.
    kv_lens : int array or list, shape (B,)

    Returns
    -------
    out : array, shaped like `q` with `v`'s head dim
    lse : array, shape ``out.shape[:-1]``
        With ``return_lse=True``.

    See Also
    --------
    attention : Describes the keyword options.

    Examples
    --------
    >>> v = np.arange(6.0).reshape(6, 1, 1)
    >>> ca.token_attention(np.zeros((1, 1, 1)), v, v, [[5, 1, -1]], [2]).ravel()
    array([3.])
    """
    arrays = {"q": q, "k": k, "v": v, "token_table": token_table, "kv_lens": kv_lens}
    return _attend(
        arrays, _TOKENS, scale, softcap, alibi_slopes, bias, score_mod, mask, mask_mod, causal, window, sinks,
        dropout, seed, q_scale, k_scale, v_scale, precision, invariant, return_lse, out,
    )  # fmt: skip


@differentiable
def sparse_attention(
    q: Array,
    k: Array,
    v: Array,
    index: tuple[Array, Array, Array, Array],
    *,
    q_offsets: Array | None = None,
    kv_offsets: Array | None = None,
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
    dropout: float = 0.0,
    seed: int | Array | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    precision: Literal["8bit"] | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Attention over listed keys only, with one list for each 64 queries of each head.

    Parameters
    ----------
    q, k, v : array
        As in `attention`, or with `q_offsets` as in `varlen_attention`.
    index : SparseIndex
        Blocks of 64 keys and single keys, in any order. A key counts once for each time it is listed, and
        a block is clipped at its sequence's end. The options hide listed keys too.
    q_offsets, kv_offsets : int array or list, shape (B + 1,), optional

    Returns
    -------
    out : array, shaped like `q` with `v`'s head dim
    lse : array, shape ``out.shape[:-1]``
        With ``return_lse=True``.

    See Also
    --------
    attention : Describes the keyword options.

    Examples
    --------
    >>> v = np.arange(8.0).reshape(1, 8, 1, 1)
    >>> keys_0_and_5 = ca.SparseIndex([[[0]]], [[[[]]]], [[[2]]], [[[[0, 5]]]])
    >>> ca.sparse_attention(0 * v, v, v, keys_0_and_5, causal=True).ravel()
    array([0. , 0. , 0. , 0. , 0. , 2.5, 2.5, 2.5])
    """
    if not isinstance(index, (tuple, list)) or len(index) != 4 or any(part is None for part in index):
        raise TypeError(f"index must be a SparseIndex of four arrays, but is {type(index).__name__}.")
    if q_offsets is None and kv_offsets is not None:
        raise ValueError("kv_offsets was given without q_offsets, but a ragged batch needs both.")
    form = _DENSE if q_offsets is None else _RAGGED
    arrays = {"q": q, "k": k, "v": v, "q_offsets": q_offsets, "kv_offsets": kv_offsets}
    arrays.update(zip(SPARSE_NAMES, index, strict=True))
    return _attend(
        arrays, form, scale, softcap, alibi_slopes, bias, score_mod, mask, mask_mod, causal, window, sinks,
        dropout, seed, q_scale, k_scale, v_scale, precision, invariant, return_lse, out,
    )  # fmt: skip


def _attend(
    arrays: dict[str, Any], form: Form, scale: Any, softcap: Any, alibi_slopes: Any, bias: Any,
    score_mod: Any, mask: Any, mask_mod: Any, causal: Any, window: Any, sinks: Any, dropout: Any, seed: Any,
    q_scale: Any, k_scale: Any, v_scale: Any, precision: Any, invariant: Any, return_lse: Any, out: Any,
) -> Any:  # fmt: skip
    """Takes the options by position, because keywords would cost a microsecond of a 10 us call."""
    if alibi_slopes is not None or bias is not None or mask is not None or sinks is not None:
        arrays.update(alibi_slopes=alibi_slopes, bias=bias, mask=mask, sinks=sinks)
    if out is not None:
        arrays["out"] = out
    if type(dropout) is ndarray or dropout:  # to torch's compiler, a NumPy scalar is one of unknown value
        arrays["seed"] = one_seed(seed, arrays["q"])
    else:
        dropout = NO_DROPOUT
    if "seed" not in arrays and k_scale is None and v_scale is None:
        options = usual_options(form, scale, softcap, causal, window, return_lse, invariant)
    else:
        k_scale, v_scale = (
            number_or_array(arrays, "k_scale", k_scale),
            number_or_array(arrays, "v_scale", v_scale),
        )
        options = AttentionOptions(
            form, scale, softcap, causal, window, return_lse, invariant, dropout, k_scale, v_scale
        )
    if q_scale is not None or precision is not None:
        options = options._replace(q_scale=number_or_array(arrays, "q_scale", q_scale), precision=precision)
    if score_mod is None and mask_mod is None:
        return run(ATTENTION, arrays, options)
    return run_with_functions(ATTENTION, arrays, options, score_mod, mask_mod)
