import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cupyattn as ca
from tests.support.compiling import ARCHS, assert_compiles
from tests.support.fake_gpu import fake, plan

UNUSED = 2**31 - 1


class Step:
    """Caches and new tokens. Only the table entries that the new tokens go through are valid."""

    def __init__(self, kind, counts, lengths, page=4, heads=3, dims=(16, 8), dtype=torch.bfloat16, skip=0):
        self.kind, self.page, self.counts, self.lengths = kind, page, counts, lengths
        width = max(lengths, default=0) // page + 1
        pages = sum(length // page + 1 for length in lengths) + 1

        def random(*shape):
            return torch.randn(*shape[:-1], shape[-1] + skip, dtype=dtype, device=kind.device)[..., skip:]

        self.caches = [random(pages, heads, page, dim).transpose(1, 2) for dim in dims]
        self.new = [random(sum(counts), heads, dim) for dim in dims]
        self.offsets = torch.tensor([0, *itertools.accumulate(counts)])
        self.kv_lens = torch.tensor(lengths, dtype=torch.int32)
        self.table = torch.full((len(counts), width), UNUSED, dtype=torch.int32)
        shuffled = torch.randperm(pages)[1:].split([length // page + 1 for length in lengths])
        self.places = []  # (sequence, page, slot) of each token
        for b, (count, length) in enumerate(zip(counts, lengths, strict=True)):
            for j in range(length - count, length):
                self.table[b, j // page] = shuffled[b][j // page]
                self.places.append((b, int(shuffled[b][j // page]), j % page))

    def check(self, packed=True, dropped=()):
        expected = [cache.cpu().clone() for cache in self.caches]
        for cache, new in zip(expected, self.new, strict=True):
            for token, (sequence, page, slot) in zip(new.cpu(), self.places, strict=False):
                if sequence not in dropped:
                    cache[page, slot] = token
        new = self.new if packed else [x.unflatten(0, (len(self.counts), -1)) for x in self.new]
        offsets = self.offsets if packed else None
        assert (
            self.kind.call(ca.append_kv, *self.caches, *new, self.table, self.kv_lens, q_offsets=offsets)
            is None
        )
        for cache, wanted in zip(self.caches, expected, strict=True):
            assert torch.equal(cache.cpu(), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("packed", [False, True])
def test_new_tokens_land_in_the_last_positions(kind, dtype, packed):
    Step(kind, [5, 5, 5], [5, 18, 8], heads=5, dims=(192, 128), dtype=dtype).check(packed)


def test_a_mixed_batch_of_many_sequences(backend):
    counts = [0, 1, 3] * 60 + [4000] + [1] * 50
    Step(backend, counts, [count + b % 9 for b, count in enumerate(counts)], 16, 8, (128, 128)).check()


@settings(max_examples=30)
@given(
    sequences=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=40),
    page=st.integers(1, 7),
    dims=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    skip=st.integers(0, 1),
)
def test_random_batches(backend, sequences, page, dims, skip):
    counts, lengths = [new for new, _ in sequences], [sum(sequence) for sequence in sequences]
    Step(backend, counts, lengths, page, 2, dims, skip=skip).check()


def test_rows_of_no_sequence_are_not_written(backend):
    step = Step(backend, [2, 3, 1, 4], [6, 3, 9, 4])
    step.offsets, step.table, step.kv_lens = step.offsets[1:-1], step.table[1:-1], step.kv_lens[1:-1]
    step.check(dropped=(0, 3))


def test_halves_of_one_array_with_reversed_features_and_lists(backend):
    both, new = torch.zeros(3, 2, 2, 1, 4, device=backend.device), torch.randn(1, 3, 1, 4)
    cache, k = backend(both), backend(new)
    ca.append_kv(cache[:, 0], cache[:, 1, ..., ::-1], k, k, [[2, 0]], [4])
    written = both.cpu()[[2, 0, 0], :, [1, 0, 1]]
    assert torch.equal(written[:, 0], new[0]) and torch.equal(written[:, 1], new[0].flip(-1))
    assert both.count_nonzero() == 2 * new.numel()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [("table", -1), ("table", 10), ("table", UNUSED), ("kv_lens", -1), ("kv_lens", 1), ("kv_lens", 13)],
)
def test_bad_pages_and_lengths_drop_their_writes(gpu_kind, name, value, packed):
    step = Step(gpu_kind, [2, 2, 2], [9, 6, 2])
    getattr(step, name)[1] = value
    step.check(packed, dropped=[1])
    with ca.checked(), pytest.raises(IndexError, match=name):
        step.check(packed)


@pytest.mark.parametrize("value", [-1, 1000, 2**32 + 4])
def test_a_bad_offset_drops_the_writes_of_its_two_sequences(gpu_kind, value):
    step = Step(gpu_kind, [2, 2, 2, 2], [9, 6, 2, 5])
    step.offsets[2] = value
    step.check(dropped=[1, 2])


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
def test_pages_past_2_to_the_31_elements():
    both = torch.empty(2**16 + 1, 2, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, 1, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    ca.append_kv(both[:, 0], both[:, 1], k, v, [[2**16]], [16])
    assert torch.equal(both[-1], torch.cat([k, v]))
    del both
    torch.cuda.empty_cache()


K_CACHE, V_CACHE = np.zeros((2, 3, 4, 2, 8))
NEW = np.ones((2, 2, 2, 8))
FLOAT8_CACHES = {name: K_CACHE.astype("float8_e4m3fn") for name in ("k_cache", "v_cache")}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": NEW.astype(np.float32)}, TypeError, "k has dtype"),
        ({"v": torch.ones(2, 2, 2, 8)}, TypeError, "v is a torch tensor"),
        ({"v": NEW[..., :4]}, ValueError, "v has shape .* head dim"),
        ({"v": NEW[:, :1]}, ValueError, "v has shape .* tokens"),
        ({"k": NEW[0]}, ValueError, "k has shape .* axes"),
        ({"v_cache": V_CACHE[:2]}, ValueError, "v_cache has shape"),
        ({"v_cache": K_CACHE}, ValueError, "shares memory"),
        ({"v_cache": np.broadcast_to(V_CACHE, V_CACHE.shape)}, ValueError, "v_cache is read-only"),
        ({"page_table": [[0], [3]]}, IndexError, r"page_table\[1, 0\] is 3"),
        ({"page_table": [[0]]}, ValueError, "page_table has shape"),
        ({"kv_lens": [2, 1]}, IndexError, r"kv_lens\[1\] is 1"),
        ({"kv_lens": [2, 5]}, IndexError, r"kv_lens\[1\] is 5"),
        ({"k": NEW[0], "v": NEW[0], "q_offsets": [0, 2, 1]}, IndexError, r"q_offsets\[2\]"),
        ({"v_cache": K_CACHE[..., 2:6], "v": NEW[..., :4]}, ValueError, "shares memory"),
        ({"v_cache": K_CACHE[..., ::2], "v": NEW[..., :4]}, ValueError, "shares memory"),
        ({"k_cache": V_CACHE[..., :4], "k": NEW[..., :4]}, ValueError, "shares memory"),
        ({"k_scale": 1.0}, ValueError, "k_scale was given, but .* float8"),
        ({"v_scale": [1.0, 1.0]}, ValueError, "v_scale was given, but .* float8"),
        ({"k_cache": FLOAT8_CACHES["k_cache"]}, TypeError, "v_cache has dtype"),
        ({**FLOAT8_CACHES, "v": NEW.astype(np.float32)}, TypeError, "v has dtype"),
        ({**FLOAT8_CACHES, "k_scale": 0}, ValueError, "k_scale is 0.0, but must be positive"),
        ({**FLOAT8_CACHES, "v_scale": [1, np.nan]}, ValueError, "v_scale is .* finite"),
        ({**FLOAT8_CACHES, "v_scale": [1, 1, 1]}, ValueError, "v_scale has shape"),
        ({"v": None}, TypeError, "v must be .* but is NoneType"),
        ({"v_cache": None}, TypeError, "v_cache must be .* but is NoneType"),
        ({**FLOAT8_CACHES, "v_cache": None, "v": None, "v_scale": 2}, ValueError, "v_scale was given, but v"),
        ({**FLOAT8_CACHES, "k_scale": "1"}, TypeError, "k_scale must be"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(changes, error, message):
    arguments = {"k_cache": K_CACHE, "v_cache": V_CACHE, "k": NEW, "v": NEW, "page_table": [[0], [1]]}
    with pytest.raises(error, match=message):
        ca.append_kv(**{**arguments, "kv_lens": [2, 4], **changes})
    assert not any(cache.view(np.uint8).any() for cache in (K_CACHE, V_CACHE, *FLOAT8_CACHES.values()))


@pytest.mark.parametrize(("arch", "dim", "piece"), [*((a, 128, "uint4") for a in ARCHS), (90, 7, "u16")])
def test_k_and_v_are_one_launch(arch, dim, piece):
    caches, new, lengths = [fake((9, 16, 8, dim)) for _ in "kv"], fake((4, 1, 8, dim)), fake((4,), "int32")
    program = plan(ca.append_kv, *caches, new, new, fake((4, 2), "int32"), lengths, arch=arch)
    (launch,) = program.launches
    assert dict(launch.kernel.macros)["PIECE"] == piece
    assert_compiles(program)
