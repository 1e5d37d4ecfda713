"""`capture`: graphs of CuPy code that own their temporaries."""

import numpy as np
import pytest
import torch

import cupyattn as ca


def test_what_is_not_a_function_is_refused():
    with pytest.raises(TypeError, match="function must be callable, but is ndarray"):
        ca.capture(np.zeros(2))


@pytest.mark.gpu
def test_replays_follow_their_inputs_and_leave_other_arrays_alone():
    import cupy

    q, k, v = (ca.from_torch(torch.randn(2, n, 2, 64, device="cuda").bfloat16()) for n in (1, 2000, 2000))
    lens, pool = cupy.array([1000, 3], np.int32), cupy.get_default_memory_pool()

    def step():
        cupy.add(lens, 100, out=lens)
        return ca.attention(q + q, k, v, kv_lens=lens)  # a temporary, and scratch for split keys

    step()
    pool.free_all_blocks()
    before = pool.total_bytes()
    replay = ca.capture(step)
    assert pool.total_bytes() == before and lens.tolist() == [1100, 103]
    for _ in range(3):
        pool.free_all_blocks()
        others = [cupy.full(size, 7, np.uint8) for size in (q.nbytes, q.nbytes, 1 << 20)]
        assert np.array_equal(replay().get(), ca.attention(q + q, k, v, kv_lens=lens).get())
        assert all((array.get() == 7).all() for array in others)
    assert lens.tolist() == [1400, 403]


@pytest.mark.gpu
def test_an_error_ends_the_capture():
    import cupy

    x, stream, allocator = cupy.ones(4), cupy.cuda.get_current_stream(), cupy.cuda.get_allocator()
    with pytest.raises(ValueError, match="weight has shape"):
        ca.capture(lambda: ca.rms_norm(x + x, x[:3]))
    assert (cupy.cuda.get_current_stream(), cupy.cuda.get_allocator()) == (stream, allocator)
    assert ca.capture(lambda: x + x)().tolist() == [2] * 4
