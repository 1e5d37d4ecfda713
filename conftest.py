"""The options of a run, and the names that the package's doctests assume."""

import gc

import numpy as np
import pytest

import cupyattn as ca


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow cases that are sampled")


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
