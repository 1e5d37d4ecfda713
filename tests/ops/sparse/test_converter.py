"""convert_vertical_slash_indexes."""

import inspect

import pytest
import torch

from cupyattn.compat.vertical_slash import convert_vertical_slash_indexes as convert
from tests.support.patterns import every_list, random_lines


def upstream_rule(q_len, kv_len, verticals, distances, group, causal):
    """For ascending verticals and descending distances, the last of which is 0."""
    if 64 * group >= q_len:
        return [], []
    group_end = 64 * (group + 1) + kv_len - (q_len if causal else 0)
    blocks = []
    for distance in distances:
        if distance >= group_end:
            continue
        wanted = max(group_end - distance, 64)
        if not blocks or wanted > blocks[-1] + 128:
            blocks.append(wanted - 64)
        elif wanted > blocks[-1] + 64:
            blocks.append(blocks[-1] + 64)
    end = min(blocks[-1] + 64, kv_len) if blocks else 0
    columns = [j for j in verticals if j < end and not any(start <= j < start + 64 for start in blocks)]
    return [start for start in blocks if start < kv_len], columns


def sorted_lines(batch, slashes):
    distances = random_lines((batch, 2, slashes), 1, 2500, descending=True)
    distances[..., -1] = 0
    return random_lines((batch, 2, 70), 0, 2500), distances


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("slashes", [1, 10, 140])
def test_the_lists_are_upstreams(backend, slashes, causal):
    q_lens, kv_lens = [2100, 1, 130, 700, 0, 64], [2100, 2500, 1999, 300, 50, 0]
    verticals, distances = sorted_lines(6, slashes)
    lengths = [torch.tensor(x, dtype=torch.int32) for x in (q_lens, kv_lens)]
    index = backend.call(convert, *lengths, verticals, distances, 2100, 64, 64, causal)
    assert [part.shape[2:] for part in index] == [(33,), (33, slashes), (33,), (33, 70)]
    for (b, h, group), *lists in every_list(index):
        lines = verticals[b, h].tolist(), distances[b, h].tolist()
        assert tuple(lists) == upstream_rule(q_lens[b], kv_lens[b], *lines, group, causal)


def test_minference_passes_one_array_of_lengths(kind):
    lengths, lines = torch.tensor([900, 500]), sorted_lines(2, 10)
    expected = kind.call(convert, lengths, lengths, *lines, 900, 64, 64)
    sizes = {"context_size": 900, "block_size_M": 64, "block_size_N": 64}
    named = {"seqlens": lengths, "vertical_indexes": lines[0], "slash_indexes": lines[1]}
    for index in (
        kind.call(convert, lengths, *lines, 900, 64, 64),
        kind.call(convert, lengths, *lines, **sizes),
        kind.call(convert, **named, **sizes),
    ):
        assert type(index) is tuple and all(map(torch.equal, index, expected))
    assert list(inspect.signature(convert).parameters)[:2] == ["q_seqlens", "kv_seqlens"]


def test_verticals_outlive_a_missing_main_diagonal(backend):
    lines = torch.tensor([[[200, 5, 200]]]), torch.tensor([[[150]]])
    lists = list(every_list(backend.call(convert, [256], [256], *lines, 256, 64, 64)))
    assert [rest for _, *rest in lists] == [[[], [5]], [[], [5]], [[0], []], [[42], [5, 200]]]


@pytest.mark.parametrize(
    ("q_len", "kv_len"), [(-1, 900), (961, 961), (900, -1), (900, 2**31 - 1), (2**32, 9)]
)
def test_bad_lengths_on_the_gpu_give_empty_lists(gpu_kind, q_len, kv_len):
    lines = sorted_lines(2, 10)
    index = gpu_kind.call(
        convert, torch.tensor([q_len, 900]), torch.tensor([kv_len, 900]), *lines, 900, 64, 64
    )
    for part, expected in zip(index, convert([0, 900], [0, 900], *lines, 900, 64, 64), strict=True):
        assert torch.equal(part.cpu(), expected)


@pytest.mark.parametrize(
    ("error", "message", "q_lens", "kv_lens", "sizes"),
    [
        (ValueError, "block_size_M is 128", [9, 9], [9, 9], (9, 128, 64)),
        (ValueError, "block_size_N is 32", [9, 9], [9, 9], (9, 64, 32)),
        (TypeError, "context_size", [9, 9], [9, 9], (9.5, 64, 64)),
        (ValueError, "kv_seqlens has shape", [9, 9], [9, 9, 9], (9, 64, 64)),
        (IndexError, r"q_seqlens\[1\] is 65", [9, 65], [9, 65], (9, 64, 64)),
        (IndexError, r"kv_seqlens\[0\] is -1", [9, 9], [-1, 9], (9, 64, 64)),
    ],
)
def test_mistakes_are_named(error, message, q_lens, kv_lens, sizes):
    with pytest.raises(error, match=message):
        convert(q_lens, kv_lens, *sorted_lines(2, 3), *sizes)
