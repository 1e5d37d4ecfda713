"""Rotary position embedding, and its tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, import_cupy
from ..core.checks import flag, integer, positive
from ..core.index_checks import check_range
from ..core.views import FLOAT32, View
from ..cpu import rotary as cpu_rope
from ..cuda import rotary as cuda_rope
from ..runtime.call import Call
from ..runtime.entry import run
from ..runtime.gradients import differentiable
from ..runtime.registry import Arrays, Autocast, Gradient, Op, parameter_of, refuse_out
from .backward import incoming_gradient
from .rope_scaling import DEFAULT_BASE, scaled_frequencies
from .rope_settings import Settings, as_dictionary
from .sequences import expect_axes


class RotaryOptions(NamedTuple):
    several: bool = False  # x is a tuple
    in_place: tuple[
        bool, ...
    ] = ()  # for each member: it is its own output, which then is not among the arrays
    interleaved: bool = False
    wrt: tuple[str, ...] = ()

    def checked(self) -> RotaryOptions:
        if type(self.interleaved) is bool:
            return self
        return self._replace(interleaved=flag("interleaved", self.interleaved))


class TableOptions(NamedTuple):
    length: int
    dim: int
    base: float = DEFAULT_BASE
    scaling: Mapping[str, Any] | None = None
    layer_type: str | None = None

    def checked(self) -> TableOptions:
        for name, value in (("length", self.length), ("dim", self.dim)):
            if integer(name, value) < 0:
                raise ValueError(f"{name} is {value}, but must not be negative.")
        if self.dim % 2:
            raise ValueError(f"dim is {self.dim}, but must be even: features are rotated in pairs.")
        if not isinstance(self.layer_type, str | None):
            raise TypeError(f"layer_type must be a string, but is {type(self.layer_type).__name__}.")
        return self._replace(length=int(self.length), dim=int(self.dim), base=positive("base", self.base))


@differentiable
def rotary(
    x: Array | tuple[Array, ...],
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    interleaved: bool = False,
    out: Array | tuple[Array, ...] | None = None,
) -> Any:
    """Turn each pair of features ``(a, b)`` into ``(a * cos - b * sin, a * sin + b * cos)``.

    Parameters
    ----------
    x : array, shape (..., seq, heads, dim), or a tuple of them
        A tuple such as ``(q, k)`` is done in one launch. Its members share a dtype and the axes
        ``(..., seq)``. A 2-D array is one head.
    cos, sin : array, broadcasting to (..., seq, r / 2), or with `positions` of shape (length, r / 2)
        The first ``r <= dim`` features are rotated, and the rest pass through. The tables may have another
        float dtype than `x`, and are best kept in float32.
    positions : int array or list that broadcasts to (..., seq), optional
        Each token's row of the tables. On the GPU, a token whose position is out of range becomes NaN.
    interleaved : bool
        Pair features ``(2i, 2i + 1)`` instead of ``(i, i + r / 2)``.
    out : array, or a tuple like `x`, optional
        Where the result goes. It may be `x`.

    Returns
    -------
    array, or a tuple like `x`

    See Also
    --------
    rotary_table : Makes `cos` and `sin`.

    Examples
    --------
    >>> cos, sin = np.array([[1.0], [0.0]]), np.array([[0.0], [1.0]])
    >>> ca.rotary(np.array([[1.0, 2.0, 3.0]]), cos, sin, positions=[1])
    array([[-2.,  1.,  3.]])
    """
    several = isinstance(x, tuple)
    if not several:
        arrays = {"x": x, "out": None if out is x else out}
        in_place: tuple[bool, ...] = (out is x,)
    else:
        outs = (None,) * len(x) if out is None else out
        if not x or not isinstance(outs, tuple) or len(outs) != len(x):
            raise ValueError(
                f"x is a tuple of {len(x)} arrays, but it needs at least one, and out, if given, must be a "
                "tuple of as many."
            )
        arrays, in_place = {}, ()
        for i, (member, result) in enumerate(zip(x, outs, strict=True)):
            arrays[f"x[{i}]"], arrays[f"out[{i}]"] = member, None if result is member else result
            in_place += (result is member,)
    arrays["cos"], arrays["sin"], arrays["positions"] = cos, sin, positions
    return run(ROTARY, arrays, RotaryOptions(several, in_place, interleaved))


def plan_rotary(call: Call, options: RotaryOptions) -> View | tuple[View, ...]:
    several, in_place = options.several, options.in_place
    suffixes = [f"[{i}]" for i in range(len(in_place))] if several else [""]
    first = call.array(call.leader)
    given = [call.array(f"x{suffix}", like=first) for suffix in suffixes]
    xs = [_with_heads(x) for x in given]
    tables = _read_tables(call, xs)

    results = tuple(
        call.writes(x) if same else call.output(f"out{suffix}", x.shape, x.dtype, may_be=[x.name])
        for x, same, suffix in zip(given, in_place, suffixes, strict=True)
    )
    members = [
        (x, x if same else _with_heads(out)) for x, out, same in zip(xs, results, in_place, strict=True)
    ]
    rotate(call, members, *tables, options.interleaved)
    return results if several else results[0]


def _read_tables(call: Call, xs: Sequence[View]) -> tuple[View, View, View | None]:
    """cos, sin and positions, as `rotate` takes them."""
    cos = call.array("cos")
    sin = call.array("sin", like=cos)
    positions = call.indices("positions") if call.has("positions") else None
    if positions is not None:
        cos, sin = (expect_axes(table, "positions", "pairs") for table in (cos, sin))
        if sin.shape != cos.shape:
            raise ValueError(f"sin has shape {sin.shape}, but must have cos's shape, {cos.shape}.")
        if positions.on_host:
            check_range(positions, 0, cos.shape[0] - 1, f"cos and sin have {cos.shape[0]} rows")
        positions = positions.broadcast_to(xs[0].shape[:-2], "(..., seq)")
    else:
        shape = (*xs[0].shape[:-2], max((*cos.shape[-1:], *sin.shape[-1:]), default=1))
        cos, sin = (table.broadcast_to(shape, "(..., seq, r / 2)").expand_dims(-2) for table in (cos, sin))
    check_rotation(xs, cos)
    return cos, sin, positions


def _with_heads(x: View) -> View:
    if x.ndim < 2:
        raise ValueError(f"{x.name} has shape {x.shape}, but needs the axes (..., seq, heads, dim).")
    return x.expand_dims(1) if x.ndim == 2 else x


def check_rotation(xs: Sequence[View], cos: View) -> None:
    """The arrays share their tokens, and have the features that the table turns."""
    for x in xs:
        if x.shape[:-2] != xs[0].shape[:-2]:
            raise ValueError(
                f"{x.name} has the axes (..., seq) = {x.shape[:-2]}, but {xs[0].name} has "
                f"{xs[0].shape[:-2]}. They need the same tokens."
            )
        if 2 * cos.shape[-1] > x.shape[-1]:
            raise ValueError(
                f"{cos.name} has {cos.shape[-1]} entries on its last axis, one for each pair of features, "
                f"but {x.name} has only {x.shape[-1]} features."
            )


def rotate(
    call: Call,
    members: Sequence[tuple[View, View]],
    cos: View,
    sin: View,
    positions: View | None,
    interleaved: bool,
    inverse: bool = False,
) -> None:
    """Rotate each checked `(x, out)`, which is in place if the two are one object.

    The tables broadcast to (..., seq, rows, r / 2). `positions`, (..., seq), picks a row; the default is 0.
    With `inverse` the angles are negated.
    """
    members = [(x, out) for x, out in members if x.size]
    if not members:
        return
    cos, sin = (table.broadcast_to(members[0][0].shape[:-2] + table.shape[-2:]) for table in (cos, sin))
    call.compute(cpu_rope.rotate, cuda_rope.rotate, members, cos, sin, positions, interleaved, inverse)


def _forward(arrays: Arrays, options: RotaryOptions, wrt: tuple[str, ...]) -> tuple[Any, tuple[()]]:
    if any(options.in_place):
        refuse_out()
    return run(ROTARY, arrays, options), ()


def _backward(
    arrays: Arrays, options: RotaryOptions, wrt: tuple[str, ...], saved: tuple, *incoming: Array
) -> tuple:
    """The transpose of a rotation turns the other way. A member that gets no gradient has none."""
    members = [name for name in arrays if parameter_of(name) == "x"]
    given = {x: g for x, g in zip(members, incoming, strict=True) if x in wrt and g is not None}
    if not given:
        return (None,) * len(wrt)
    gradients = {f"grad_out{x[1:]}": gradient for x, gradient in given.items()}
    turned = run(ROTARY_BACKWARD, gradients | arrays, options._replace(wrt=tuple(given)))
    return tuple(map(dict(zip(given, turned, strict=True)).get, wrt))


def plan_rotary_backward(call: Call, options: RotaryOptions) -> tuple[View, ...]:
    """The members of x serve only to check their gradients, so torch does not keep them."""
    names = options.wrt
    first = call.array(call.leader)
    given = [call.array(f"grad_out{name[1:]}", like=first) for name in names]
    for name, gradient in zip(names, given, strict=True):
        if call.has(name):
            incoming_gradient(call, gradient.name, call.array(name), call.array(name).shape)
    xs = [_with_heads(gradient) for gradient in given]
    tables = _read_tables(call, xs)
    results = tuple(call.empty(name, x.shape, x.dtype) for name, x in zip(names, given, strict=True))
    members = [(x, _with_heads(out)) for x, out in zip(xs, results, strict=True)]
    rotate(call, members, *tables, options.interleaved, inverse=True)
    return results


ROTARY = Op(
    "rotary",
    plan_rotary,
    RotaryOptions,
    Gradient(("x",), _backward, _forward, unread=("x",)),
    Autocast(("x",), "widest"),
)
ROTARY_BACKWARD = Op("rotary_backward", plan_rotary_backward, RotaryOptions)


def rotary_table(
    length: int,
    dim: int,
    *,
    base: float = DEFAULT_BASE,
    scaling: Any = None,
    layer_type: str | None = None,
    like: Array | None = None,
) -> tuple[Array, Array]:
    """The cosines and sines of ``position * base ** (-2 * i / dim)``, for `rotary`.

    Parameters
    ----------
    length : int
        The number of positions. "dynamic" and "longrope" give the frequencies of a sequence this long.
    dim : int
        The head dim, which is even.
    base : float
    scaling : transformers config or dict, optional
        A config, the contents of its ``config.json``, or its ``rope_parameters`` or ``rope_scaling``. The
        ``rope_type`` is "default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional" or
        "axial". Its ``rope_theta``, if it has one, is the base, and its attention factor is multiplied into
        both tables. A key that is not known gets a warning.
    layer_type : str, optional
        Picks from settings that are nested by the type of layer, such as "sliding_attention". Where that
        entry is None, the tables rotate nothing.
    like : array, optional
        The tables get its kind and device. By default they are CuPy arrays on the current device.

    Returns
    -------
    cos, sin : float32 array, shape (length, r / 2)
        ``r`` is `dim` times any ``partial_rotary_factor``. "proportional" keeps `dim`, with angles of 0.
        The angles are computed in float64, so late positions are as accurate as early ones.

    Examples
    --------
    >>> cos, sin = ca.rotary_table(2, 4, like=np.empty(0))
    >>> sin.astype(float).round(4)
    array([[0.    , 0.    ],
           [0.8415, 0.01  ]])
    """
    options = TableOptions(length, dim, base, as_dictionary(scaling), layer_type)
    if like is None:
        _frequencies(options.checked(), warns=False)  # a bad argument is reported before a missing GPU
        try:
            like = import_cupy().empty(1)
        except (ImportError, RuntimeError) as error:
            raise RuntimeError(
                "like was not given, so the tables are CuPy arrays, but CuPy cannot use a GPU here. "
                "For tables on the host, pass a NumPy array or a CPU tensor as like."
            ) from error
    return run(ROTARY_TABLE, {"like": like}, options)


def plan_rotary_table(call: Call, options: TableOptions) -> tuple[View, View]:
    frequencies, amplitude = _frequencies(options)
    cos, sin = (call.empty(name, (options.length, len(frequencies)), FLOAT32) for name in ("cos", "sin"))
    if cos.size:
        call.compute(cpu_rope.fill_table, cuda_rope.fill_table, cos, sin, frequencies, amplitude)
    return cos, sin


def _frequencies(options: TableOptions, warns: bool = True) -> tuple[np.ndarray, float]:
    settings = Settings(options.scaling, options.layer_type)
    if warns:
        settings.warn_of_unknown_keys()
    return scaled_frequencies(options.length, options.dim, options.base, settings)


ROTARY_TABLE = Op("rotary_table", plan_rotary_table, TableOptions)
