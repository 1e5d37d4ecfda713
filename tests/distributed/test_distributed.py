"""Starts each group of ranks once, on loopback, and reports each of its checks as a test."""

import datetime
import functools
import multiprocessing
import os
import time
import traceback

import pytest
import torch
import torch.distributed as dist

from cupyattn.distributed.ranks import Ranks
from tests.support.fake_gpu import fake
from tests.support.kinds import KINDS

from . import checks

pytestmark = pytest.mark.xdist_group("distributed")
TIMEOUT = datetime.timedelta(seconds=40)


def run_rank(rank, count, backend, on_gpu, folder):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_RAS_ENABLE="0"
    )
    os.environ["NCCL_HOSTID"] = (
        f"rank{rank}"  # NCCL lets two ranks share a GPU only if it takes them for two hosts
    )
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/store", TIMEOUT, count, rank)
    for number, (check, kind) in enumerate((checks.ON_GPU if on_gpu else checks.ON_HOST).values()):
        torch.manual_seed(0)
        try:
            check(KINDS[kind], None)
            report = "passed"
        except (Exception, pytest.fail.Exception):
            report = traceback.format_exc()
        (folder / f"draft-{rank}").write_text(report)
        (folder / f"draft-{rank}").rename(folder / f"{number}-{rank}")
    if on_gpu:  # on the host, the last check is of ranks that end with no farewell
        dist.barrier()
        dist.destroy_process_group()
    os._exit(0)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload([__name__])  # imports torch once for all ranks

    @functools.cache
    def start_group(count, *setting):
        folder = tmp_path_factory.mktemp("ranks")
        ranks = [context.Process(target=run_rank, args=(r, count, *setting, folder)) for r in range(count)]
        for process in ranks:
            process.start()
            started.append(process)
        return folder, ranks, time.monotonic() + 200

    def read(name, count, backend, on_gpu):
        folder, ranks, deadline = start_group(count, backend, on_gpu)
        number = list(checks.ON_GPU if on_gpu else checks.ON_HOST).index(name)
        for rank, process in enumerate(ranks):
            path = folder / f"{number}-{rank}"
            while not path.exists() and process.is_alive() and time.monotonic() < deadline:
                time.sleep(0.02)
            yield path.read_text() if path.exists() else "did not get this far"

    yield read
    for process in started:
        process.kill()
        process.join()


def assert_passed(reports):
    failures = [f"rank {rank}: {report}" for rank, report in enumerate(reports) if report != "passed"]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize("name", checks.ON_HOST)
@pytest.mark.parametrize("count", [2, 4])
def test_on_the_host(reports, count, name):
    assert_passed(reports(name, count, "gloo", on_gpu=False))


@pytest.mark.gpu
@pytest.mark.parametrize("name", checks.ON_GPU)
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_two_ranks_on_one_gpu(reports, backend, name):
    assert_passed(reports(name, 2, backend, on_gpu=True))


def test_messages_go_by_the_gpu_of_the_arrays(monkeypatch):
    for name, value in {"get_rank": 0, "get_world_size": 1, "get_backend_config": "cuda:nccl"}.items():
        monkeypatch.setattr(dist, name, lambda group, value=value: value)
    used = []
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, device: used.append(device) or tensor)
    monkeypatch.setattr(Ranks, "gather", lambda _, tensor: tensor[None])
    for array in (fake((2, 4), device=3), "no array"):
        Ranks(None, array).agree(causal=True)
    assert used == [3, None]
