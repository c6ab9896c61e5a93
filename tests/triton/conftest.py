"""Triton decides at import whether it interprets or compiles, so each has ranks of its own."""

import contextlib
import functools
import importlib.util
import os
from unittest import mock

import pytest

from tests.support.pool import RankPool, fork_ranks


@contextlib.contextmanager
def _fork_with(variables, *arguments):
    with contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, variables):
            stack.enter_context(fork_ranks(*arguments))
        yield


def _pool(**variables):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    return RankPool(2, launch=functools.partial(_fork_with, variables))


@pytest.fixture(scope="package")
def interpreter():
    with _pool(TRITON_INTERPRET="1") as pool:
        yield pool


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    """New ranks, which see no GPU and start with an empty cache."""
    cache = str(tmp_path_factory.mktemp("triton"))
    with _pool(TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache, CUDA_VISIBLE_DEVICES="") as pool:
        yield pool
