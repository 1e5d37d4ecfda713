"""The benchmark's workloads at tiny sizes, its checks and its arithmetic."""

import dataclasses
import functools

import pytest
import torch

from benchmarks import run as cli
from benchmarks.harness import rehearsal, timing, yardsticks
from benchmarks.harness.workload import OURS
from benchmarks.report import report
from benchmarks.workloads import elementwise, functions, groups, peers
from benchmarks.workloads.accuracy import Accuracy
from benchmarks.workloads.attention import Attention, HiddenTiles
from benchmarks.workloads.caches import Float8, Latent, Replay
from benchmarks.workloads.eight_bits import EightBitAccuracy, Float8Products, Quantising
from benchmarks.workloads.key_mass import KeyMass
from benchmarks.workloads.latent import Float8Latent, TopK
from benchmarks.workloads.models import UNPATCHED, ModelStep
from benchmarks.workloads.ordinary import OddRowsTraining, Ordinary, OrdinaryTraining, draw_calls
from benchmarks.workloads.sparse import BlockSparse, SparseBackward, SparseTraining, VerticalSlash
from benchmarks.workloads.stand_ins import AttentionStandIn
from benchmarks.workloads.training import Backward, Training
from cupyattn.jit.compiler import compile_cubin

SMALL = {"heads": 4, "kv_heads": 2, "dim": 16}
ATTENTION = [
    Attention(((40, 40),) * 2, **SMALL, causal=True),
    Attention(((40, 40),) * 2, **SMALL, dim_v=8),
    Attention(((40, 40),) * 2, **SMALL, bias=True),
    Attention(((40, 40),) * 2, **SMALL, mask=True),
    Attention(((40, 40),), **SMALL, window=7),
    Attention(((40, 40), (3, 3), (17, 17)), **SMALL, causal=True, softcap=1.0),
    Attention(((20, 48), (1, 32), (1, 16)), **SMALL, causal=True, page_size=16),
    Attention(((4, 48),) * 3, **SMALL, causal=True, page_size=16),
    Attention(((1, 64), (1, 16)), **SMALL, page_size=1, table_keys=128),
    Attention(((1, 64),) * 2, **SMALL, page_size=16, window=15),
    *(
        AttentionStandIn(((1, 64),) * 2, **SMALL, page_size=1, function=function)
        for function in ("flash_attn_varlen_func", "flash_attn_with_kvcache", "token_attn")
    ),
    BlockSparse(((1024, 1024),), **SMALL),
    VerticalSlash(((1024, 1024),), **SMALL, verticals=40, slashes=128),
    HiddenTiles(((40, 40),) * 2, **SMALL),
    *(Attention(((40, 40),), **SMALL, dtype=dtype) for dtype in (torch.float32, torch.float64)),
    Float8(((1, 64),) * 2, **SMALL, page_size=16),
    Attention(((40, 40),), **SMALL, invariant=True),
    Training(((64, 64),) * 2, **SMALL, causal=True, invariant=True),
    Float8Products(((40, 40),) * 2, **SMALL, causal=True),
    Quantising(((40, 40),), **SMALL),
    Latent(((1, 64),) * 2, 4, 1, 24, 16, page_size=16),
    Float8Latent(((2, 64),) * 2, 4, 1, 24, 16),
    TopK(((1, 16),) * 3, 4, 1, 24, 16, slots=64),
    KeyMass(((40, 40),) * 2, **SMALL),
    KeyMass(((20, 48), (1, 32)), **SMALL, causal=True, page_size=16),
    *(
        kind(((64, 64),) * 2, **SMALL, pattern=pattern, measures=measures, mask=as_array)
        for pattern, measures in [
            (functions.documents, (20, 3, 41)),
            (functions.prefixes, (30, 5)),
            (functions.video, (4, 1, 1)),
            (functions.chunks, (24, 5)),
        ]
        for kind, as_array in [(functions.Masked, False), (functions.MaskedTraining, True)]
    ),
    functions.Packed(((64, 64),), **SMALL, measures=(16,) * 4),
    functions.Scored(((40, 40),), **SMALL, table=True),
    functions.ScoredTraining(((64, 64),), **SMALL),
    functions.LearnedTable(((64, 64),), **SMALL),
    functions.SpelledOut(((40, 40),), **SMALL, window=7, softcap=1.0),
    SparseTraining(((1024, 1024),), **SMALL),
    OddRowsTraining(((16, 16),), 2, 2, 12),
    Ordinary(((9, 17),) * 2, **SMALL, padding=True, dropout=0.1),
    *(
        OrdinaryTraining(((16, 16),) * 3, **SMALL, **{option: True})
        for option in ("bias", "padding", "causal")
    ),
]
REPLAY = Replay(((1, 64), (1, 16)), **SMALL, page_size=16, table_keys=128, earlier=((1, 128),) * 2)
ELEMENTWISE = [
    dataclasses.replace(row, tokens=64) for row in groups.ELEMENTWISE + groups.COPIES + groups.STAND_INS[-1:]
]


def name_of(work):
    return work.name


def build(work, contenders):
    return timing.attempt(work.builders(work.input_sets("cpu", count=2), contenders))


@pytest.mark.parametrize("work", ATTENTION + ELEMENTWISE, ids=name_of)
def test_ours_and_plain_torch_pass_the_check(work):
    portable = OURS, "math", "all-true", "default", "varlen", "ALiBi", "built-in"
    contenders = {name: c for name, c in work.contenders().items() if name in portable}
    for calls in build(work, contenders).values():
        assert isinstance(calls, list) and len(calls) == 2, calls


@pytest.mark.parametrize("spoil", [lambda out: out.roll(1, 1), lambda out: out * torch.nan])
def test_wrong_and_missing_contenders_are_reported_and_the_rest_go_on(spoil):
    work = ATTENTION[0]
    contenders = {
        "wrong": lambda work, first: lambda x: spoil(work.ours(first)(x)),
        "absent": lambda work, first: __import__("no_such_peer"),
        OURS: Attention.ours,
    }
    built = build(work, contenders)
    assert built["wrong"].startswith("failed: ArithmeticError: wrong result")
    assert built["absent"] == "missing: no_such_peer"
    assert isinstance(built[OURS], list)


def test_a_seed_draws_the_calls_and_the_worst_are_repeated(capsys):
    assert draw_calls(1) == draw_calls(1) != draw_calls(2)
    args = cli.parse(["drawn", "--seed", "7"])
    group = next(group for group in groups.GROUPS if group.title == "drawn")
    assert cli.chosen_rows(group, args) == draw_calls(7)
    results = report.Report(None, {}, "", timing.QUICK)
    for i, work in enumerate(group.rows):
        results.add(group, work, {OURS: 1.0, "cuDNN": 1.0 + abs(i - 30)}, {})
    results.close(group)
    worst = capsys.readouterr().out.partition("worst rows:\n")[2].splitlines()
    assert len(worst) == 8 and worst[0].startswith(f"1.000 {group.rows[30].name} |")
    cli.parse([])


def test_dropout_is_timed_though_it_is_not_checked():
    work = Ordinary(((16, 16),), **SMALL, dropout=0.5)
    portable = {name: work.contenders()[name] for name in (OURS, "math")}
    plain = build(dataclasses.replace(work, dropout=0.0), portable)
    for name, calls in build(work, portable).items():
        assert (calls[0]() - plain[name][0]()).abs().max() > 0.1


def test_a_model_takes_the_same_steps_with_the_patch_and_without():
    work = ModelStep(2, 16, 2, 16, 1, causal=True)
    built = build(work, work.contenders())
    ours, theirs = (built[name][0]() for name in (OURS, UNPATCHED))
    assert 0 < (ours - theirs).norm() < 0.01 * theirs.norm()


def test_a_race_takes_the_median_of_each_contenders_turns():
    builders = {"a": lambda: [9.0, 1.0, 2.0], "b": lambda: 1 / 0}
    results = timing._take_turns(builders, lambda times: lambda hot: times.pop(), rounds=3)
    assert results == {"a": 2.0, "b": "failed: ZeroDivisionError: division by zero"}


def test_only_a_contender_that_has_just_run_is_spared_the_heating():
    turns = []
    builders = {name: lambda name=name: name for name in "abc"}
    timing._take_turns(builders, lambda name: lambda hot: turns.append((name, hot)) or 1.0, rounds=3)
    names = [name for name, _ in turns]
    assert all(sorted(names[start : start + 3]) == ["a", "b", "c"] for start in (0, 3, 6))
    assert [hot for _, hot in turns] == [i > 0 and names[i - 1] == names[i] for i in range(9)]
    assert sum(hot for _, hot in turns) == 2


@pytest.mark.parametrize("operand", "qkv")
def test_one_operand_in_tf32_fails_a_float32_row(operand):
    def rounded(work, first):
        tf32 = getattr(first, operand).half().float()  # which has the same 11 bits
        return lambda x: work.ours(x)(type(x)(**vars(x) | {operand: tf32}))

    work = Attention(((256, 256),), 2, 2, 64, dtype=torch.float32)
    assert "wrong result" in build(work, {"TF32": rounded})["TF32"]


@pytest.mark.parametrize("spoilt", range(3))
def test_one_token_of_any_gradient_can_fail_the_check(spoilt):
    work = Training(((64, 64),) * 2, **SMALL, causal=True)

    def wrong(work, first):
        gradients = [gradient.clone() for gradient in work.contenders()["math"](work, first)(first)]
        gradients[spoilt][-20] = 0
        return lambda x: gradients

    built = build(work, {"math": work.contenders()["math"], "wrong": wrong})
    assert isinstance(built["math"], list) and "wrong result" in built["wrong"]


@pytest.mark.parametrize(
    ("work", "name"),
    [
        *((Backward(((64, 64),) * 2, 2, 2, 16, causal=True), name) for name in (OURS, "FA2")),
        *((SparseBackward(((1024, 1024),), **SMALL, invariant=True), name) for name in (OURS, "default")),
    ],
)
def test_a_backward_pass_can_be_run_alone_and_again(work, name):
    [call] = build(work, {name: work.contenders()[name]})[name]
    assert all(map(torch.equal, call(), call()))


@pytest.mark.parametrize("data", EightBitAccuracy.KINDS)
def test_rounding_the_inputs_to_float8_counts_as_error(data):
    work = EightBitAccuracy(((64, 64),), 2, 2, data=data)
    contenders = {name: work.contenders()[name] for name in (OURS, "float8")}
    errors = work.errors(contenders, *work.input_sets("cpu", count=1))
    assert errors[OURS] < 3e3 and 2e4 < errors["float8"] < 3e5


def test_a_float8_cache_holds_the_keys_and_values_over_their_scales():
    [x] = Float8(((1, 64),) * 2, **SMALL, page_size=16).input_sets("cpu", count=1)
    for cache, scale, values in ((x.k_cache, x.k_scale, x.k), (x.v_cache, x.v_scale, x.v)):
        assert cache.dtype == torch.float8_e4m3fn and scale.unique().numel() == 2
        assert torch.equal(cache.float()[x.pages].flatten(0, 1) * scale[:, None], values.float())


def test_a_replay_is_captured_at_the_earlier_lengths_and_checked_at_the_later(monkeypatch):
    class Graph:
        def __init__(self, calls):
            self.replay = lambda: [call() for call in calls]

    def watched(work, first):
        return lambda x: seen.append(x.kv_lens.tolist()) or work.ours(first)(x)

    def frozen(work, first):
        return functools.partial(lambda outs, x: outs.setdefault(0, work.ours(first)(x)), {})

    seen = []
    monkeypatch.setattr(timing, "Graph", Graph)
    built = build(REPLAY, {OURS: watched, "frozen": frozen})
    assert seen == [[128, 128], [64, 16], [64, 16]]
    assert isinstance(built[OURS], Graph) and "wrong result" in built["frozen"]


@pytest.mark.parametrize("work", [row for row in groups.HOST if row.kind == "torch"], ids=name_of)
def test_host_rows_change_their_pointers_only_if_they_say_so(work):
    calls = work.ours("cpu")
    assert len(calls) == len(work.sdpa("cpu"))
    assert len({call.args[1].data_ptr() for call in calls}) == (len(calls) if work.changing else 1)
    shapes = {call.args[3 if work.paged else 1].shape for call in calls}
    assert len(shapes) == (len(calls) if work.changing else 1)


@pytest.mark.parametrize("work", [row for row in groups.HOST_FUNCTIONS if row.kind == "torch"], ids=name_of)
def test_host_rows_with_functions_pass_them(work):
    assert tuple(work.ours("cpu")[0].keywords) == work.functions


def test_the_error_of_a_rounded_result_is_that_of_bfloat16():
    work = Accuracy(((64, 64),), **SMALL, outliers=True)
    errors = work.errors({OURS: Attention.ours}, *work.input_sets("cpu", count=1))
    assert 2**-11 < errors[OURS] / 1e6 < 2**-8


def test_work_is_counted_by_visible_pairs():
    assert groups.find("prefill", "4 x 4096, 16/16, d 128").flops == 4 * 128 * 16 * 4 * 4096**2
    assert Attention(((2, 5), (1, 3)), 1, 1, 8, dim_v=4, causal=True).flops == 2 * 12 * (4 + 5 + 3)
    assert Attention(((4, 4),), 2, 1, window=1).visible_pairs == 2 * (1 + 2 + 2 + 2)
    assert groups.find("sweep", "window").visible_keys == 32 * 4096
    assert groups.find("decode", "64 x 4096").nbytes == 2**30 + 2 * 64 * 32 * 128 * 2
    assert groups.find("training", "d 128").flops == 3.5 * 4 * 128 * 16 * 4 * 4096**2
    assert groups.find("caches", "576").nbytes == 64 * 2 * (4096 * 576 + 16 * (576 + 512))
    assert groups.find("caches", "float8").nbytes == 2**29 + 2 * 64 * 32 * 128 * 2
    assert elementwise.SwiGLU(8192).nbytes == 3 * 8192 * 14336 * 2
    blocks = BlockSparse(((1024, 1024),), **SMALL)
    assert (
        blocks.visible_pairs == blocks.blocks.repeat_interleave(128, 1).repeat_interleave(128, 2).tril().sum()
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_flex_attention_is_given_the_same_pattern_with_its_full_blocks_marked(sparse):
    work = (
        BlockSparse(((1024, 1024),), **SMALL) if sparse else Attention(((1024, 1024),), **SMALL, window=383)
    )
    mask = peers.flex_mask(work, work.blocks if sparse else None, "cpu")
    visible = torch.ones(1, 1024, 1024, dtype=torch.bool).tril().triu(-(work.window or 1024))
    tiles = visible.view(1, 8, 128, 8, 128).transpose(2, 3).flatten(3)
    chosen = work.blocks if sparse else True
    assert torch.equal(mask.to_dense()[0].bool(), tiles.any(-1) & chosen)
    assert torch.equal(mask.full_kv_num_blocks[0], (tiles.all(-1) & chosen).sum(-1))


def test_rows_have_their_own_names_and_a_peer_to_be_rated_against():
    for group in groups.GROUPS:
        assert len({row.name for row in group.rows}) == len(group.rows)
        assert group.peers == ("limit",) or all(set(group.peers) & set(r.contenders()) for r in group.rows)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ([], {"cuDNN", "FA3-split", "FlashInfer-cores", "FlashInfer-tensor", "floor"}),
        (["--peers"], set()),
        (["--peers", "fa2"], {"FA2"}),
        (
            ["--add", "fa2", "--skip", "cudnn", "FA3-split", "flashinfer"],
            {"floor", "FA2"},
        ),
    ],
)
def test_options_pick_rows_and_peers(options, names):
    args = cli.parse(["decode", "--rows", "1 x 8192", *options])
    [(group, work)] = [(group, row) for group in groups.GROUPS for row in cli.chosen_rows(group, args)]
    assert set(cli.chosen_contenders(group, work, args)) == {OURS, *names}


@pytest.mark.parametrize("argv", [["prefil"], ["--skip", "FA9"], ["--rows", "no such row"]])
def test_a_misspelt_choice_is_refused(argv, capsys):
    with pytest.raises(SystemExit):
        cli.parse(argv)
    assert argv[-1] in capsys.readouterr().err


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="No GPU"):
        cli.main(["prefill"])


def test_the_yardsticks_compile():
    cubin, _ = compile_cubin(yardsticks.SOURCE.read_text(), 80)
    assert b"read_pair" in cubin and b"copy_vectors" in cubin


@pytest.mark.gpu
@pytest.mark.parametrize("place", [(0, 0), (0, 1500), (1, 2048), (1, -1)])
def test_the_floor_reads_to_both_ends(place):
    words = torch.zeros(2, 4096, dtype=torch.int32, device="cuda")
    flag = yardsticks.read_flag().zero_()
    yardsticks.read(*words)
    assert flag.item() == 0
    words[place] = 0x12345678
    yardsticks.read(*words)
    assert flag.item() == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("work", "names"),
    [
        (elementwise.SwiGLU(64), (OURS, "copy")),
        (dataclasses.replace(REPLAY, heads=32, kv_heads=8, dim=128), (OURS, "recaptured")),
        *((kind(((256, 256),), 2, 2, 64, causal=True), ("FA2",)) for kind in (Training, Backward)),
    ],
    ids=["swiglu", "replay", "training", "backward"],
)
def test_a_race_times_captured_graphs_after_a_rehearsal(work, names):
    contenders = {name: work.contenders()[name] for name in names}
    with rehearsal.compiling_only():
        work.rehearse(contenders)
    results = timing.race(work.builders(work.input_sets(count=2), contenders), timing.Method(1, 1, 1))
    assert all(isinstance(time, float) and time > 0.5 for time in results.values()), results
