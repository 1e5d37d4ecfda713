"""The types of functions.py, where spelling out every option for each overload would bury the code."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypedDict, overload

from typing_extensions import Unpack

from ...core.arrays import Array

Window: TypeAlias = tuple[int | None, int | None]
_State: TypeAlias = tuple[Array, Array]
_Index: TypeAlias = tuple[Array, Array, Array, Array]

class _Options(TypedDict, total=False):
    scale: float | None
    softcap: float | None
    alibi_slopes: Array | None
    bias: Array | None
    score_mod: Callable[..., Any] | None
    mask: Array | None
    mask_mod: Callable[..., Any] | None
    causal: bool
    window: Window | None
    sinks: Array | None
    dropout: float
    seed: int | Array | None
    q_scale: Any
    k_scale: Any
    v_scale: Any
    precision: Literal["8bit"] | None
    invariant: bool
    out: Array | None

class _DenseOptions(_Options, total=False):
    kv_lens: Array | None
    layout: str

class _PagedOptions(_Options, total=False):
    q_offsets: Array | None

class _SparseOptions(_PagedOptions, total=False):
    kv_offsets: Array | None

# False comes first because mypy takes the first match, and a call with **options matches all three.
# fmt: off
@overload
def attention(q: Array, k: Array, v: Array,
              *, return_lse: Literal[False] = False, **options: Unpack[_DenseOptions]) -> Array: ...
@overload
def attention(q: Array, k: Array, v: Array,
              *, return_lse: Literal[True], **options: Unpack[_DenseOptions]) -> _State: ...
@overload
def attention(q: Array, k: Array, v: Array,
              *, return_lse: bool, **options: Unpack[_DenseOptions]) -> Any: ...

@overload
def varlen_attention(q: Array, k: Array, v: Array, q_offsets: Array, kv_offsets: Array | None = None,
                     *, return_lse: Literal[False] = False, **options: Unpack[_Options]) -> Array: ...
@overload
def varlen_attention(q: Array, k: Array, v: Array, q_offsets: Array, kv_offsets: Array | None = None,
                     *, return_lse: Literal[True], **options: Unpack[_Options]) -> _State: ...
@overload
def varlen_attention(q: Array, k: Array, v: Array, q_offsets: Array, kv_offsets: Array | None = None,
                     *, return_lse: bool, **options: Unpack[_Options]) -> Any: ...

@overload
def paged_attention(q: Array, k_cache: Array, v_cache: Array, page_table: Array, kv_lens: Array,
                    *, return_lse: Literal[False] = False, **options: Unpack[_PagedOptions]) -> Array: ...
@overload
def paged_attention(q: Array, k_cache: Array, v_cache: Array, page_table: Array, kv_lens: Array,
                    *, return_lse: Literal[True], **options: Unpack[_PagedOptions]) -> _State: ...
@overload
def paged_attention(q: Array, k_cache: Array, v_cache: Array, page_table: Array, kv_lens: Array,
                    *, return_lse: bool, **options: Unpack[_PagedOptions]) -> Any: ...

@overload
def token_attention(q: Array, k: Array, v: Array, token_table: Array, kv_lens: Array,
                    *, return_lse: Literal[False] = False, **options: Unpack[_Options]) -> Array: ...
@overload
def token_attention(q: Array, k: Array, v: Array, token_table: Array, kv_lens: Array,
                    *, return_lse: Literal[True], **options: Unpack[_Options]) -> _State: ...
@overload
def token_attention(q: Array, k: Array, v: Array, token_table: Array, kv_lens: Array,
                    *, return_lse: bool, **options: Unpack[_Options]) -> Any: ...

@overload
def sparse_attention(q: Array, k: Array, v: Array, index: _Index,
                     *, return_lse: Literal[False] = False, **options: Unpack[_SparseOptions]) -> Array: ...
@overload
def sparse_attention(q: Array, k: Array, v: Array, index: _Index,
                     *, return_lse: Literal[True], **options: Unpack[_SparseOptions]) -> _State: ...
@overload
def sparse_attention(q: Array, k: Array, v: Array, index: _Index,
                     *, return_lse: bool, **options: Unpack[_SparseOptions]) -> Any: ...
