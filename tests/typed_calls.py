"""What a user's type checker must say of these calls. `mypy` reads this file, and nothing runs it."""

from typing import Any

from typing_extensions import assert_type

import cupyattn as ca

State = tuple[Any, Any]


def return_lse_gives_a_pair(x: Any, index: ca.SparseIndex) -> None:
    assert_type(ca.attention(x, x, x, causal=True, kv_lens=x, return_lse=True), State)
    assert_type(ca.varlen_attention(x, x, x, x, return_lse=True), State)
    assert_type(ca.paged_attention(x, x, x, x, x, q_offsets=x, return_lse=True), State)
    assert_type(ca.token_attention(x, x, x, x, x, return_lse=True), State)
    assert_type(ca.sparse_attention(x, x, x, index, return_lse=True), State)
    assert_type(ca.distributed.ring_attention(x, x, x, causal=True, return_lse=True), State)
    assert_type(ca.distributed.sharded_paged_attention(x, x, x, x, x, return_lse=True), State)


def other_calls_give_any_array(x: Any, flag: bool, options: dict[str, Any]) -> None:
    assert_type(ca.attention(x, x, x, window=(4, None)), Any)
    assert_type(ca.attention(x, x, x, return_lse=flag), Any)
    assert_type(ca.attention(x, x, x, **options), Any)
    assert_type(ca.distributed.ring_attention(x, x, x, return_lse=False), Any)


def mistakes_are_reported(x: Any) -> None:
    """An ignore that is not needed is itself an error."""
    ca.attention(x, x, x, casual=True)  # type: ignore[call-overload]
    ca.attention(x, x, x, window=4, return_lse=True)  # type: ignore[call-overload]
    ca.token_attention(x, x, x, x, x, layout="hsd")  # type: ignore[call-overload]
    _out, _lse, _more = ca.attention(x, x, x, return_lse=True)  # type: ignore[misc]
