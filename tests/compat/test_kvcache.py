import math

import pytest
import torch

import cupyattn as ca
from cupyattn.compat import flash_attn, vllm_flash_attn
from tests.support.fake_gpu import FakeGpu, fake, plan
from tests.support.rotation import assert_rotated, random_tables

from .data import assert_sequences, ints, paged, queries, random

ROOM = 80


class Cache:
    """Three sequences in a cache of one of upstream's layouts, with NaN in all but their live slots."""

    def __init__(self, layout, lengths, new, device):
        self.starts = [2, 0, 17] if "leftpad" in layout else [0, 0, 0]
        self.lengths, self.arguments = lengths, {}
        self.old = [
            random(2, n - start, 2, 64, device=device) for n, start in zip(lengths, self.starts, strict=True)
        ]
        if layout == "paged":
            with_room = [torch.nn.functional.pad(kv, (0, 0, 0, 0, 0, new), value=math.nan) for kv in self.old]
            k_cache, v_cache, self.table = paged(with_room, 16)
            self.memory, self.arguments["block_table"] = torch.stack([k_cache, v_cache]), self.table
        else:
            self.table = ints([4, 0, 2] if "rows" in layout else [0, 1, 2])[:, None]
            self.memory = torch.full((2, 5, ROOM, 2, 64), math.nan, dtype=torch.float16, device=device)
            for b, kv in enumerate(self.old):
                self.memory[:, int(self.table[b]), self.starts[b] : lengths[b]] = kv
        if "rows" in layout:
            self.arguments["cache_batch_idx"] = self.table[:, 0]
        if "leftpad" in layout:
            self.arguments["cache_leftpad"] = ints(self.starts)

    def read(self, new):
        """Each sequence's (k, v) after an append. Nothing else may have been written."""
        sequences = []
        for pages, start, length, old in zip(self.table, self.starts, self.lengths, self.old, strict=True):
            used = pages[: -(-(length + new) // self.memory.shape[2])].tolist()
            sequences.append(self.memory[:, used].flatten(1, 2)[:, start : length + new])
            assert torch.equal(sequences[-1][:, : length - start], old)
        assert self.memory.isfinite().sum() == sum(kv.numel() for kv in sequences)
        return sequences


each_layout = pytest.mark.parametrize("layout", ["plain", "paged", "rows", "leftpad", "rows and leftpad"])


@each_layout
@pytest.mark.parametrize("seqlens", [[30, 0, 75], 33])
@pytest.mark.parametrize("new", [0, 5])
def test_append_and_attend(kind, layout, seqlens, new):
    lengths = [seqlens] * 3 if isinstance(seqlens, int) else seqlens
    cache = Cache(layout, lengths, new, kind.device)
    q, kv = queries(3, 2, 4, 64, device=kind.device), random(2, 3, new, 2, 64, device=kind.device)
    cache_seqlens = seqlens if isinstance(seqlens, int) else ints(seqlens).to(kind.device)
    result = kind.call(
        flash_attn.flash_attn_with_kvcache, q, *cache.memory, *(kv if new else ()),
        cache_seqlens=cache_seqlens, causal=True, return_softmax_lse=True, **cache.arguments,
    )  # fmt: skip
    sequences = cache.read(new)
    assert all(
        torch.equal(stored[:, stored.shape[1] - new :], kv[:, b]) for b, stored in enumerate(sequences)
    )
    assert isinstance(seqlens, int) or cache_seqlens.tolist() == seqlens
    assert_sequences(result, q, sequences, causal=True)


@each_layout
@pytest.mark.parametrize(
    ("seqlens", "q_len", "interleaved", "theirs", "ours"),
    [
        ([30, 0, 70], 3, True, {"causal": True}, {"causal": True}),
        ([30, 0, 70], 3, False, {}, {}),
        ([30, 0, 70], 1, True, {}, {}),
        (33, 5, False, {"window_size": (9, 1)}, {"window": (9, 1)}),
        (33, 2, True, {}, {}),
    ],
)
def test_rotary(backend, layout, seqlens, q_len, interleaved, theirs, ours):
    lengths = [seqlens] * 3 if isinstance(seqlens, int) else seqlens
    cache = Cache(layout, lengths, 3, backend.device)
    q, kv = queries(3, q_len, 4, 64, device=backend.device), random(2, 3, 3, 2, 64, device=backend.device)
    (cos, sin), inputs = (table.half() for table in random_tables(ROOM + 16, 16)), (q.clone(), kv.clone())
    result = backend.call(
        flash_attn.flash_attn_with_kvcache, q, *cache.memory, *kv, cos, sin,
        seqlens if isinstance(seqlens, int) else ints(seqlens),
        rotary_interleaved=interleaved, return_softmax_lse=True, **cache.arguments, **theirs,
    )  # fmt: skip
    assert torch.equal(q, inputs[0]) and torch.equal(kv, inputs[1])
    sequences = cache.read(3)
    for b, (k, v) in enumerate(sequences):
        assert_rotated(k[-3:], kv[0, b], cos[lengths[b] :][:3], sin[lengths[b] :][:3], interleaved)
        assert torch.equal(v[-3:], kv[1, b])
    positions = ints(lengths)[:, None] + torch.arange(q_len) * bool(theirs)
    turned = backend.call(ca.rotary, q, cos, sin, positions=positions, interleaved=interleaved)
    assert_sequences(result, turned, sequences, **ours)


@pytest.mark.parametrize("name", [None, "cache_batch_idx", "block_table"])
def test_no_lengths_means_the_whole_cache(kind, name):
    q, caches = queries(2, 1, 4, 64, device=kind.device), random(2, 4, 16, 2, 64, device=kind.device)
    table = ints({None: [0, 1], "cache_batch_idx": [3, 3], "block_table": [[2, 0], [1, 3]]}[name])
    for more in [{name: table}, {name: table.tolist()}] if name else [{}]:
        result = kind.call(flash_attn.flash_attn_with_kvcache, q, *caches, return_softmax_lse=True, **more)
        assert_sequences(result, q, [caches[:, row.reshape(-1).tolist()].flatten(1, 2) for row in table])


def test_out_sinks_and_alibi(kind):
    cache, q = Cache("paged", [30, 0, 75], 0, kind.device), queries(3, 1, 4, 64, device=kind.device)
    sinks, slopes = random(4, device=kind.device, dtype=torch.bfloat16), torch.rand(4, device=kind.device)
    for theirs, ours in (
        ({"s_aux": sinks, "fa_version": 3}, {"sinks": sinks}),
        ({"alibi_slopes": slopes},) * 2,
    ):
        out = torch.full_like(q, math.nan)
        returned, lse = kind.call(
            vllm_flash_attn.flash_attn_with_kvcache, q, *cache.memory, cache_seqlens=ints(cache.lengths),
            return_softmax_lse=True, out=out, **cache.arguments, **theirs,
        )  # fmt: skip
        assert returned.data_ptr() == out.data_ptr()
        assert_sequences((out, lse), q, cache.old, **ours)


def test_a_full_cache_row_drops_the_write_and_gives_nan(gpu_kind):
    cache = Cache("plain", [30, ROOM, 75], 1, "cuda")
    q, kv = queries(3, 1, 4, 64, device="cuda"), random(2, 3, 1, 2, 64, device="cuda")
    before = cache.memory.isfinite().sum()
    out = gpu_kind.call(
        flash_attn.flash_attn_with_kvcache, q, *cache.memory, *kv, cache_seqlens=ints(cache.lengths)
    )
    assert out[1].isnan().all() and out[::2].isfinite().all()
    assert cache.memory.isfinite().sum() - before == kv[:, ::2].numel()


NEW, TABLE = torch.ones(2, 1, 1, 8), torch.ones(6, 4)
ROTARY = {"rotary_cos": TABLE, "rotary_sin": TABLE}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache_seqlens": None}, ValueError, "without cache_seqlens"),
        ({"cache_seqlens": 6}, IndexError, "cache_seqlens is 6"),
        ({"cache_seqlens": ints([0, 6])}, IndexError, r"cache_seqlens\[1\] is 6"),
        ({"cache_batch_idx": ints([0, 2])}, IndexError, "cache_batch_idx.* is 2"),
        ({"cache_leftpad": ints([0, 4])}, IndexError, r"cache_leftpad\[1\] is 4"),
        ({"cache_leftpad": ints([0, 0]), "block_table": ints([[0], [1]])}, ValueError, "cannot be combined"),
        ({"block_table": [[0], [1, 0]]}, ValueError, "block_table must be .* rectangular"),
        ({"v": None}, TypeError, "v must be"),
        ({"v": NEW.double()}, TypeError, "v has dtype"),
        ({"k": NEW[:1], "v": NEW[:1]}, ValueError, "k has shape"),
        ({"q": torch.ones(3, 1, 1, 8)}, ValueError, "a row for each"),
        ({"q": NEW[0]}, ValueError, "q has shape"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes has shape"),
        ({"softmax_scale": math.inf}, ValueError, "softmax_scale is inf"),
        ({"rotary_cos": TABLE}, TypeError, "rotary_sin must be"),
        ({**ROTARY, "k": None, "v": None}, ValueError, "without k and v"),
        ({"rotary_cos": TABLE[:5], "rotary_sin": TABLE[:5]}, ValueError, "a row for each"),
        ({**ROTARY, "q": torch.ones(2, 6, 1, 8), "causal": True}, IndexError, "position 7"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(changes, error, message):
    caches = torch.zeros(2, 2, 6, 1, 8)
    arguments = {"q": NEW, "k_cache": caches[0], "v_cache": caches[1], "k": NEW, "v": NEW}
    with pytest.raises(error, match=message):
        flash_attn.flash_attn_with_kvcache(**{**arguments, "cache_seqlens": ints([1, 2]), **changes})
    assert not caches.any()


@pytest.mark.parametrize("seqlens", [None, 20])
@pytest.mark.parametrize(("name", "shape"), [("block_table", (2, 3)), ("cache_batch_idx", (2,))])
def test_one_length_for_all_is_planned_once_and_not_uploaded(name, shape, seqlens):
    with FakeGpu() as gpu:
        q, cache = fake((2, 1, 4, 64)), fake((8, 32, 2, 64))
        table = {name: fake(shape, "int32")}
        for _ in range(3):
            flash_attn.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=seqlens, **table)
    assert len(gpu.programs) == 1 and [kernel.entry for kernel in gpu.kernels] == ["decode"]


def test_a_decode_step_adds_two_small_launches():
    q, cache, new, table = (
        fake((4, 1, 32, 128)),
        fake((4, 9999, 8, 128)),
        fake((4, 1, 8, 128)),
        fake((9999, 64)),
    )
    lengths = fake((4,), "int32")
    caches = cache, fake(cache.shape)
    step = plan(flash_attn.flash_attn_with_kvcache, q, *caches, new, new, table, table, lengths)
    native = plan(ca.attention, q, cache, cache, kv_lens=lengths)
    assert [launch.kernel.entry for launch in step.launches[:2]] == ["rotary", "append"]
    assert [launch.kernel for launch in step.launches[2:]] == [launch.kernel for launch in native.launches]
    assert step.scratch_bytes - native.scratch_bytes < 2 * q.nbytes
