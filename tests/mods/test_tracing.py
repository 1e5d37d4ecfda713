"""What a function may be written with, where it may keep its arrays, and what it is told when it errs."""

import functools
import math
import operator
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import cupyattn as ca
from cupyattn.mods.graph import parse
from cupyattn.mods.trace import trace
from tests.support.fake_gpu import FakeGpu, fake
from tests.support.kinds import KINDS

on_host = pytest.mark.parametrize("kind", [KINDS["numpy"], KINDS["torch_cpu"]], ids=["numpy", "torch_cpu"])
KEYS = 6
TABLE = torch.linspace(-1, 2, 2 * KEYS, dtype=torch.float64).view(2, KEYS)
GLOBAL_TABLE = TABLE.numpy()


def scores(score_mod=None, mask_mod=None, kind=KINDS["numpy"]):
    """What the functions make of a score of 1, for each key and the first of two sequences' last query."""
    q = kind(torch.ones(2, 1, 1, 1, dtype=torch.float64))
    k = kind(torch.ones(KEYS, 1, 1, dtype=torch.float64))
    v = kind(torch.eye(KEYS, dtype=torch.float64)[:, None])
    out, lse = ca.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod, return_lse=True)
    return (kind.tensor(out).log() + kind.tensor(lse)[..., None])[1, 0, 0].detach()


def assert_scores(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=torch.float64), rtol=1e-11, atol=1e-11)


def spellings(name):
    """The function of this name in each library that has it, and the method."""
    cupy = pytest.importorskip("cupy")
    found = [getattr(library, name) for library in (np, cupy, torch) if hasattr(library, name)]
    return found + [lambda x, *rest: getattr(x, name)(*rest)] * hasattr(torch.Tensor, name)


FLOATS = torch.arange(KEYS, dtype=torch.float64) * 0.75 + 0.5
INTEGERS = torch.arange(KEYS) * 2 - 5
OF_ONE = "exp exp2 log log2 log1p sqrt rsqrt tanh sigmoid sin cos floor sign abs negative logical_not"
OF_TWO = (
    "minimum maximum add subtract multiply divide floor_divide remainder pow less greater_equal not_equal"
)
OF_BITS = "bitwise_and bitwise_or bitwise_xor logical_and logical_or bitwise_left_shift bitwise_right_shift"


@on_host
@pytest.mark.parametrize("name", OF_ONE.split())
def test_functions_of_one_value(kind, name):
    for function in spellings(name):
        actual = scores(lambda s, b, h, i, j, f=function: f(j * 0.75 + s / 2), kind=kind)
        assert_scores(actual, getattr(torch, name)(FLOATS))


@on_host
@pytest.mark.parametrize("name", f"{OF_TWO} {OF_BITS}".split())
def test_functions_of_two_values(kind, name):
    other = 2 if name in OF_BITS else -1.5
    first = INTEGERS if name in OF_BITS else FLOATS
    table = kind(first)
    for function in spellings(name):
        actual = scores(lambda s, b, h, i, j, f=function: f(table[j], other * b), kind=kind)
        assert_scores(actual, getattr(torch, name)(first, torch.tensor(other, dtype=first.dtype)))


@on_host
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "ge", "eq"])
def test_operators_take_any_scalar_on_either_side(kind, name):
    apply, own = getattr(operator, name), kind(torch.tensor(2.0))
    hidden = types.SimpleNamespace(own=own)
    for get in (lambda: 2, lambda: 2.0, lambda: np.float32(2), lambda: np.int64(2), lambda: own,
                lambda: hidden.own, lambda: torch.tensor(2.0)):  # fmt: skip
        for sides in (1, -1):

            def score_mod(score, b, h, q_idx, kv_idx, get=get, sides=sides):
                return apply(*(kv_idx * 0.75 + 0.5, get())[::sides]) / 8

            assert_scores(scores(score_mod, kind=kind), apply(*(FLOATS, 2)[::sides]).double() / 8)


@pytest.mark.parametrize(
    "expression",
    [
        "x // 4 + x % 4 + x // -4 + x % -4 + 7 // x + 7 % x",
        "(x << 2) + (x >> 1) + (1 << abs(x)) + (~x & 6) + (x | 2) + (3 ^ x)",
        "x**2 - x**3 / 9 + 2 ** abs(x) + (+x) + sum(divmod(x, 3)) + x**0",
        "2 ** (x / 2) + (x / 2) ** -2 + 1.5**x + (x / 4) ** 9",
    ],
)
def test_integers_follow_python(expression):
    function = eval(f"lambda x: {expression}")
    assert_scores(scores(lambda s, b, h, i, j: function(2 * j - 5)), [function(x) for x in INTEGERS.tolist()])


@on_host
@pytest.mark.parametrize(
    "expression",
    [
        "x.clamp(-2, 3) + x.clamp(min=0) + x.clip(max=1) + torch.clamp(x, 2, 1)",
        "x.clamp_min(1).clamp_max(4) + torch.clamp(x, min=-x, max=x.abs() - 1)",
        "torch.where(x > 0, x, 0.5) + x.where(x < 0, 2) + torch.where(x > 2, 1, 0)",
        "(x / 2).to(torch.int32) + (x / 2).long() + (x - 1).bool() + x.float() / 4 + x.to(x.device)",
        "(x / 7).to(torch.bfloat16).double() + (x / 3).half().to(s.dtype) + x.type_as(s) + x.to(s)",
        "torch.div(x, 3, rounding_mode='floor') + torch.div(x, -2, rounding_mode='trunc')",
        "torch.min(x, torch.full_like(x, 2)) + torch.max(x, torch.zeros_like(x)) + x.new_ones(())",
        "((x > 0) + (x > 2)) * 1 + ((x > 0) * (x < 4)) * 2 + (x > 0).int() + (x > 2).int()",
        "torch.special.expit(s * x) + torch.nn.functional.sigmoid(s) + torch.pow(input=s * x, exponent=2)",
    ],
)
def test_the_rest_follows_torch(kind, expression):
    function = eval(f"lambda s, x: {expression}")
    actual = scores(lambda s, b, h, i, j: function(s, 2 * j - 5), kind=kind)
    assert_scores(actual, function(torch.ones(KEYS, dtype=torch.float64), INTEGERS))


def test_the_rest_follows_numpy():
    def function(xp, s, x):
        picked = xp.where(x > 0, xp.clip(x, -1, 3), 0.5) + xp.clip(x, None, 0) + xp.power(s * x, 2)
        return picked + (x / 2).astype(xp.int32) + x.astype("float32") + xp.mod(x, 3).astype(s.dtype)

    for xp in (np, pytest.importorskip("cupy")):
        actual = scores(lambda s, b, h, i, j, xp=xp: function(xp, s, 2 * j - 5))
        assert_scores(actual, function(np, np.ones(KEYS), INTEGERS.numpy()))


def test_cupys_special_functions():
    special = pytest.importorskip("cupyx.scipy.special")
    actual = scores(lambda s, b, h, i, j: special.log1p(j) + special.expit(j) + special.exp2(-j))
    keys = torch.arange(KEYS, dtype=torch.float64)
    assert_scores(actual, keys.log1p() + keys.sigmoid() + 2**-keys)


@on_host
def test_torchs_combinators(kind):
    flags = kind(torch.tensor([True, False, True, True, False, False]))
    mask_mod = or_masks(
        and_masks(lambda b, h, i, j: flags[j], lambda b, h, i, j: j > 0, noop_mask), and_masks()
    )
    assert_scores(scores(mask_mod=mask_mod, kind=kind), [1] * KEYS)
    mask_mod = or_masks(and_masks(lambda b, h, i, j: flags[j], lambda b, h, i, j: j > 0), or_masks())
    assert_scores(scores(mask_mod=mask_mod, kind=kind), [-math.inf, -math.inf, 1, 1, -math.inf, -math.inf])


def from_globals(b, kv_idx):
    return GLOBAL_TABLE[b, kv_idx]


@on_host
def test_arrays_are_found_wherever_a_function_keeps_them(kind, monkeypatch):
    table = kind(TABLE)
    monkeypatch.setitem(globals(), "GLOBAL_TABLE", table)
    tables = {"all": [None, (table,)]}

    def with_defaults(score, b, h, q_idx, kv_idx, first=table, *, second=table):
        return (first[b, kv_idx] + second[b][kv_idx - KEYS]) / 2

    def recursive(b, kv_idx, depth):
        return recursive(b, kv_idx, depth - 1) if depth else table[b, kv_idx]

    class Model:
        def method(self, score, b, h, q_idx, kv_idx):
            return table[b, kv_idx]

        __call__ = method

    look_up = functools.partial(lambda array, b, kv_idx: array[b, kv_idx], table)
    for score_mod in (
        with_defaults,
        Model().method,
        Model(),
        functools.partial(lambda s, b, h, i, j, x: x[b, j], x=table),
        lambda s, b, h, i, j: GLOBAL_TABLE[1][j],
        lambda s, b, h, i, j: (lambda: from_globals(b, j))(),
        lambda s, b, h, i, j: look_up(b, j),
        lambda s, b, h, i, j: recursive(b, j, 2),
        lambda s, b, h, i, j: tables["all"][1][0][b, j],
        lambda s, b, h, i, j: table[len(table) - 1, j % table.shape[1]] * (table.ndim - 1),
    ):
        assert_scores(scores(score_mod, kind=kind), TABLE[1])
    assert GLOBAL_TABLE is with_defaults.__defaults__[0] is tables["all"][1][0] is table


def test_a_tensor_may_be_anywhere_but_an_array_needs_a_partial(kind):
    holder = types.SimpleNamespace(table=kind(TABLE), list=[0.5, 0.25])
    unreached = [lambda s, b, h, i, j: holder.list[h]]
    for score_mod in (lambda s, b, h, i, j: holder.table[b][j], lambda s, b, h, i, j: holder.table[b, j]):
        if kind.name.startswith("torch"):
            assert_scores(scores(score_mod, kind=kind).cpu(), TABLE[1])
        else:
            unreached.append(score_mod)
    for score_mod in unreached:
        with pytest.raises(TypeError, match=r"score_mod=functools\.partial\(function, table=table\)"):
            scores(score_mod, kind=kind)


def test_scalars_of_the_device_and_of_the_host(gpu_kind):
    holder = types.SimpleNamespace(own=gpu_kind(torch.tensor(2.0)))
    own, array = holder.own, np.array(0.5)

    def score_mod(score, b, h, q_idx, kv_idx):
        return holder.own * kv_idx + (holder.own < kv_idx) - own / score + array * score * torch.tensor(3.0)

    expected = [2 * j + (j > 2) - 0.5 for j in range(KEYS)]
    assert_scores(scores(score_mod, kind=gpu_kind).cpu(), expected)


def test_a_function_keeps_its_own_state_and_threads_share_it():
    calls, count, table, number = [], 0, TABLE.numpy(), np.array(1.0)

    def score_mod(score, b, h, q_idx, kv_idx, shift):
        nonlocal count
        count += 1
        calls.append(shift)
        total = number
        total += table[b, kv_idx]
        return total + shift

    assert_scores(scores(functools.partial(score_mod, shift=0)), TABLE[1] + 1)
    assert (count, calls, number) == (1, [0], 1)
    with ThreadPoolExecutor(4) as pool:
        for shift, actual in enumerate(
            pool.map(lambda n: scores(functools.partial(score_mod, shift=n)), range(40))
        ):
            assert_scores(actual, TABLE[1] + 1 + shift)


def test_only_an_integer_is_compiled_in_and_only_until_it_changes():
    def graph(cap, width, block=64):
        arrays = {"q": np.zeros(1, np.float32)}
        return trace("score_mod", lambda s, b, h, i, j: s * cap + (i // block - j < width), arrays), arrays

    first, second, third = (graph(*values)[0] for values in ((0.5, 8), (-3.0, 9), (math.inf, 8)))
    assert first != second == third == graph(1.0, -(2**31))[0]
    assert [node.value for node in parse(third).nodes if node.op == "const"] == [64]
    assert list(graph(1.0, -7)[1].values())[1:] == [0x3F800000, -7]


def test_one_plan_serves_new_functions_arrays_and_numbers():
    def attend(slope, width):
        table = fake((2, 512), "float32")
        ca.attention(q, q, q, score_mod=lambda s, b, h, i, j: s + slope * table[h, (i - j) % width])

    q = fake((1, 256, 2, 64))
    with FakeGpu() as gpu:
        for call in range(6):
            attend(0.5 + call, 100 + call)
    assert len(gpu.programs) == 2


@on_host
@pytest.mark.parametrize(
    ("option", "expression", "advice"),
    [
        ("score_mod", "s if i > j else -s", r"where\(condition, a, b\)"),
        ("score_mod", "max(s, 0)", "maximum"),
        ("score_mod", "math.exp(s)", "functions of NumPy"),
        ("score_mod", "s + int(j)", "astype"),
        ("score_mod", "torch.erf(s)", "uses erf.* tanh"),
        ("score_mod", "np.arctan(s)", "uses arctan"),
        ("score_mod", "cupy.arctan(s)", "uses arctan"),
        ("score_mod", "np.sum(s)", "uses sum"),
        ("score_mod", "s.sum()", "uses .sum"),
        ("score_mod", "s.clamp_(0, 1)", "uses .?clamp_"),
        ("score_mod", "round(s)", "could not be traced"),
        ("score_mod", "torch.add(s, s, alpha=2)", r"\(got an unexpected .* only its operands"),
        ("score_mod", "s + np.float32(j)", "astype"),
        ("score_mod", "s + torch.tensor(j)", "Write|partial"),
        ("score_mod", "s + {0: 1.0}[h]", "could not be traced"),
        ("score_mod", "s + table[j]", r"shape \(2, 6\) with 1 indices"),
        ("score_mod", "s + table[h, i, j]", "with 3 indices"),
        ("score_mod", "s * table", "with 0 indices"),
        ("score_mod", "s + table[:, j]", "one index for each axis"),
        ("score_mod", "s + table[h, j / 2]", "Divide with //"),
        ("score_mod", "s + 1j", "complex"),
        ("score_mod", "None", "Write return"),
        ("mask_mod", "i >= j and j > 0", "&"),
        ("mask_mod", "not i >= j", "~"),
        ("mask_mod", "0 < j < 3", r"\(a < b\) & \(b < c\)"),
        ("mask_mod", "i - j", "must give a bool"),
        ("mask_mod", "table[h, j]", "must give a bool"),
        ("mask_mod", "(i > 0.5 & j)", "parentheses"),
    ],
)
def test_a_mistake_names_the_option_and_says_what_to_write(kind, option, expression, advice):
    names = {
        "math": math,
        "np": np,
        "torch": torch,
        "cupy": pytest.importorskip("cupy"),
        "table": kind(TABLE),
    }
    function = eval(f"lambda {'s, ' * (option == 'score_mod')}b, h, i, j: {expression}", names)
    with pytest.raises(TypeError, match=f"^{option} .*({advice})"):
        scores(**{option: function}, kind=kind)


def test_other_mistakes():
    kept = []
    scores(lambda s, b, h, i, j: kept.append(j) or s)
    for options, message in (
        (
            {"score_mod": lambda b, h, i, j: i > j},
            r"score_mod .* a function of \(score, b, h, q_idx, kv_idx\)",
        ),
        ({"mask_mod": np.ones(3, bool)}, "mask_mod must be a function"),
        ({"score_mod": lambda s, b, h, i, j: s + kept[0]}, "another call"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[h, j]}, r"score_mod\[0\] is a torch tensor"),
        ({"score_mod": lambda s, b, h, i, j, x=np.ones(2, complex): x[h]}, "dtype complex128"),  # noqa: B008
    ):
        with pytest.raises(TypeError, match=message):
            scores(**options)
    with pytest.raises(ZeroDivisionError):  # the function's own
        scores(lambda s, b, h, i, j: s + 1 / 0)


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        '{"a": 1}',
        '[["score","float",[],null],["trap(); exp","float",[0],null]]',
        '[["score","double",[],null]]',
        '[["const","int",[],"1); trap("]]',
        '[["const","int",[],2147483648]]',
        '[["const","float",[],1.5]]',
        '[["number","float",[],-1]]',
        '[["neg","int",[0],null]]',
        '[["h","int",[],null],["exp","float",[0],null]]',
        '[["score","float",[],null],["round","float",[0],16.0]]',
        '[["score","float",[],null],["load","float",[0],0]]',
    ],
)
def test_a_stored_graph_is_checked_before_it_becomes_source(text):
    with pytest.raises(ValueError, match="not a score or mask function"):
        parse(text)
