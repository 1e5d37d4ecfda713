"""A first call compiles its kernels side by side, logs each, and shows progress on a terminal."""

import logging
import os
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import cupyattn as ca
from cupyattn.jit import compiler, loading
from tests.support.fake_gpu import FakeGpu, fake


def first_call():
    """Two kernels: one uploads the lengths."""
    return ca.attention(*(fake((2, 256, 4, 64)) for _ in "qkv"), kv_lens=[5, 6])


def before_each_load(step):
    real = compiler.load

    def load(*variant):
        if threading.current_thread() is not threading.main_thread():
            step(variant[0])
        return real(*variant)

    return mock.patch.object(compiler, "load", load)


def test_a_programs_kernels_compile_at_the_same_time(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    with FakeGpu() as gpu:
        first_call()
    all_inside = threading.Barrier(len(set(gpu.kernels)), timeout=20)
    assert all_inside.parties > 1
    met = []
    with FakeGpu(), before_each_load(lambda kernel: met.append(all_inside.wait())):
        first_call()
        first_call()
    assert len(met) == all_inside.parties


def test_nothing_is_launched_if_one_kernel_does_not_compile():
    def fail(kernel):
        if kernel.entry != "upload":
            raise RuntimeError("NVRTC's words")

    with FakeGpu() as gpu:
        with before_each_load(fail), pytest.raises(RuntimeError, match="NVRTC's words"):
            first_call()
        assert not [event for event in gpu.events if event[0] == "launch"]
        first_call()
        assert [event for event in gpu.events if event[0] == "launch"]


@pytest.mark.parametrize(("terminal", "seconds"), [(True, 0.3), (False, 0.3), (True, 0)])
def test_only_a_terminal_sees_progress_and_only_of_a_long_compile(monkeypatch, capsys, terminal, seconds):
    monkeypatch.setattr(loading, "_QUIET_SECONDS", 0.05 if seconds else 60)
    monkeypatch.setattr(loading, "_TICK_SECONDS", 0.02)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with FakeGpu(), before_each_load(lambda kernel: time.sleep(seconds)):
        first_call()
    out, err = capsys.readouterr()
    assert not out
    if terminal and seconds:
        assert "compiling kernels, 0 of" in err and err.endswith(" \r")
    else:
        assert not err


def levels(caplog):
    return [(record.levelname, record.getMessage().partition(" for sm_")[0]) for record in caplog.records]


def test_a_compile_is_logged_and_a_cached_kernel_only_when_debugging(monkeypatch, tmp_path, caplog):
    cupy = pytest.importorskip("cupy")
    module = mock.Mock(**{"get_function.return_value": SimpleNamespace(ptr=1)})
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_REPEATS_OPTIONS", (99, 0))
    monkeypatch.setattr(compiler, "device_properties", lambda device: (90, 132))
    monkeypatch.setattr(cupy.cuda, "Module", lambda: module)
    monkeypatch.setattr(cupy.cuda.driver, "funcGetAttribute", lambda *arguments: 0)
    kernel = compiler.Kernel.of(
        "common/upload.cu", "upload", ELEMENT=np.dtype("float16"), OFF=False, CODE="a b"
    )
    with caplog.at_level(logging.DEBUG, "cupyattn"):
        for _ in range(2):
            compiler._cached_cubin.cache_clear()
            compiler.load.__wrapped__(kernel, 90, 0, 0)
    assert levels(caplog) == [
        ("INFO", "Compiled upload(ELEMENT=f16)"),
        ("DEBUG", "Loaded upload(ELEMENT=f16)"),
    ]


@pytest.mark.gpu
def test_cupys_compile_is_logged_once(caplog):
    kernel = compiler.Kernel.of("common/upload.cu", "upload", UNIQUE=time.time_ns())
    with caplog.at_level(logging.DEBUG, "cupyattn"):
        for shared_bytes in (0, 16):
            compiler.load(kernel, 80, 0, shared_bytes)
    assert [level for level, _ in levels(caplog)] == ["INFO", "DEBUG"]
