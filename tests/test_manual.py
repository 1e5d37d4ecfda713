"""Runs the Python blocks of each page in order, as one script. The docstrings' examples run as doctests."""

import functools
import html
import inspect
import operator
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import cupyattn as ca
from tests.support.processes import ROOT

ON_HOST = {"import cupy as cp": "import numpy as cp", '"cuda"': '"cpu"', "torch.cuda.set_device": "int"}


def blocks(page):
    """Each is padded to its place in the page, so that a traceback shows the right line."""
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


PAGES = [path.relative_to(ROOT).as_posix() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]


@pytest.fixture
def cheaply(page, monkeypatch):
    """No download, no code generation by Inductor, and a group of one rank on loopback."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    start = functools.partial(dist.init_process_group, "gloo", store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", lambda backend: start())
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("LOCAL_RANK", "0")
    if any("from_pretrained" in block for block in blocks(page)):
        from transformers import AutoModelForCausalLM, LlamaConfig

        tiny = LlamaConfig(
            vocab_size=8, hidden_size=128, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
        )
        load = functools.partial(AutoModelForCausalLM.from_config, tiny)
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda name, **options: load(**options))
    before = set(sys.modules)
    np.random.seed(0)
    yield
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in ca.compat.__all__:  # a stand-in that the page installed
            del sys.modules[name]


@pytest.mark.filterwarnings("ignore:.* is installed, so it stays")
@pytest.mark.parametrize(
    "on_gpu", [pytest.param(False, id="host"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_examples_run(page, on_gpu, cheaply):
    names = {"__name__": "example"}
    for block in blocks(page):
        if not on_gpu:
            if "cp.cuda." in block:
                continue
            for old, new in ON_HOST.items():
                block = block.replace(old, new)
        exec(compile(block, ROOT / page, "exec"), names)


def test_the_reference_has_every_public_name_with_its_real_parameters(tmp_path):
    pytest.importorskip("mkdocstrings_handlers.python", reason="needs the docs extra")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-q", "-d", tmp_path], cwd=ROOT, check=True)
    page = (tmp_path / "api/index.html").read_text(encoding="utf-8")
    _, *sections = re.split(r'<h\d id="cupyattn\.([\w.]+)"', page)
    plain = [html.unescape(re.sub(r"<[^>]*>|\s", "", text)) for text in sections[1::2]]
    texts = dict(zip(sections[::2], plain, strict=True))
    for name in (*ca.__all__, *[f"distributed.{name}" for name in ca.distributed.__all__]):
        member, text = operator.attrgetter(name)(ca), texts[name]
        if inspect.isfunction(member):
            for parameter in inspect.signature(member).parameters:
                assert re.search(rf"[(,*]{parameter}[,=)]", text), f"{name} lacks {parameter}"
    assert "**options" not in texts["attention"]  # as the stub has it
    assert "shape(H,)" in texts["attention"]  # not read as a Python call


def test_the_picture_shows_what_the_guide_says():
    causal, window, *_ = runpy.run_path(str(ROOT / "docs/draw_patterns.py"))["patterns"]().values()
    ahead = np.arange(12) - (12 - 8 + np.arange(8)[:, None])
    assert np.array_equal(causal, ahead <= 0)
    assert np.array_equal(window, (ahead >= -3) & (ahead <= 1))


def test_the_design_page_names_files_that_exist():
    folders = "cupyattn", "kernels_cu", "tests", "tools", "benchmarks"
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:pyi?|cuh?))`", (ROOT / "docs/design.md").read_text())
    assert named and not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]
