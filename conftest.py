"""Gives the package's doctests the names that they assume."""

import numpy as np
import pytest

import cupyattn as ca


@pytest.fixture(autouse=True, scope="session")
def doctest_names(doctest_namespace):
    doctest_namespace.update(np=np, ca=ca)
