"""Lets dropout and the score and mask functions see the caller's `b` and `h` in a call that has others.

Under `torch.vmap` one call runs the sequences of all samples, and on DTensors only those of this rank.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

import torch

from ..cpu.attention.dropout import SEQUENCE_STEP
from ..mods.graph import Builder, parse
from ..mods.trace import PARAMETERS
from ..runtime.registry import Arrays, Options, parameter_of


def reads_numbers(options: Options) -> bool:
    return any(getattr(options, name, None) for name in (*PARAMETERS, "dropout"))


def seed_as_tensor(seed: object, device: torch.device) -> torch.Tensor:
    if isinstance(seed, torch.Tensor):
        return seed.to(device).flatten()
    while isinstance(seed, list):
        (seed,) = seed
    return torch.full((1,), seed, dtype=torch.int64, device=device)  # type: ignore[call-overload]


def with_seeds(arrays: Arrays, options: Options, seeds: torch.Tensor, b: torch.Tensor) -> Options:
    """Give sequence i the pattern that sequence b[i] has under seeds[i].

    The hash starts from the seed plus a multiple of the sequence's number, so a seed can make up for that.
    """
    step = (SEQUENCE_STEP + 2**63) % 2**64 - 2**63
    arrays["seed"] = seeds + (b - torch.arange(len(b), device=b.device)) * step
    return options._replace(form=options.form._replace(per_sequence=True))


def with_lookups(
    arrays: Arrays, options: Options, lookups: dict[str, torch.Tensor], stacked: Collection[str] = ()
) -> Options:
    """`lookups` has the caller's "b" or "h" for each of this call's, and the "sample" for each `b`.

    The functions' arrays that are `stacked` have gained a first axis, of samples.
    """
    for option in PARAMETERS:
        if (text := getattr(options, option, None)) is not None:
            names = [name for name in arrays if parameter_of(name) == option]
            places = tuple(place for place, name in enumerate(names) if name in stacked)
            text, used = _rewritten(text, len(names), tuple(lookups), places)
            arrays.update(
                {f"{option}[{place}]": lookups[key].int() for place, key in enumerate(used, len(names))}
            )
            options = options._replace(**{option: text})
    return options


@functools.lru_cache(256)
def _rewritten(
    text: str, arrays: int, keys: tuple[str, ...], stacked: tuple[int, ...]
) -> tuple[str, list[str]]:
    """The new graph, and the lookups that it reads after its own arrays."""
    builder = Builder()
    used: list[str] = []

    def look_up(key: str) -> int:
        used.extend({key} - set(used))
        index = builder.add("h" if key == "h" else "b", "int")
        return builder.add("load", "int", index, value=arrays + used.index(key))

    places: list[int] = []
    for op, kind, args, value in parse(text).nodes:
        operands = [look_up("sample")] if op == "load" and value in stacked else []
        operands += [places[arg] for arg in args]
        places.append(look_up(op) if op in keys else builder.add(op, kind, *operands, value=value))
    return builder.finish(places[-1]).text, used
