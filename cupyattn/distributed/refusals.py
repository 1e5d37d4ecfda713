"""Refuses the options of attention that a function over several ranks cannot honour."""

from __future__ import annotations

from typing import Any


def refuse_options(function: str, options: dict[str, Any], known: tuple[str, ...], reason: str) -> None:
    """A known option may be given if it is switched off."""
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}.")
        if value is not None and (name not in ("causal", "dropout") or value):
            raise ValueError(f"{function} was given {name}, which {reason}.")
