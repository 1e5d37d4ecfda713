"""The options of a run, and the names that the package's doctests assume."""

import gc
import os

import numpy as np
import pytest

import cupyattn as ca


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow cases that are sampled")


def pytest_configure(config):
    """Parallel workers inherit this. Their BLAS threads would only spin on each other's cores."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes millions of objects that stay, and need not be searched."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def doctest_names(doctest_namespace):
    doctest_namespace.update(np=np, ca=ca)
