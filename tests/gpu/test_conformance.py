"""The conformance suite, with its tensors moved to the GPU."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.conformance.cases import Planner
from tests.conformance.test_aliasing import *  # noqa: F403
from tests.conformance.test_counts import *  # noqa: F403
from tests.conformance.test_groups import *  # noqa: F403
from tests.conformance.test_ops import *  # noqa: F403
from tests.conformance.test_point_to_point import *  # noqa: F403
from tests.conformance.test_random import *  # noqa: F403
from tests.gpu.jobs import NCCLS, ON_STAND_IN, Uploading
from tests.support.backends import BACKENDS, Backend

# NCCL runs a process's calls one after another, so these would wait for each other for ever.
NEED_OVERLAP = {
    "test_a_rank_may_send_to_itself",
    "test_all_start_a_large_send_before_receiving",
    "test_each_communicator_has_an_order_of_its_own",
    "test_exchange_is_not_a_collective",
    "test_messages_stay_within_their_communicator",
    "test_messages_with_one_tag_arrive_in_order",
    "test_polling_is_enough_to_finish",
    "test_sends_do_not_queue_behind_collectives",
}
# To save time, some backends take only what sets them apart from one that takes the whole suite.
WHOLE_SUITE = ("nccl",) if ON_STAND_IN else (*NCCLS, "native")
SAMPLES = {
    "torch-nccl": ("test_async", "test_exchange_with_everyone"),
    "native": (
        "test_layouts_that_differ_by_rank",
        "test_empty_and_tiny_tensors",
        "test_any_source",
        "test_polling_is_enough_to_finish",
        "test_a_part_is_its_own_slice_of_the_whole",
    ),
    "gloo": ("test_a_rank_whose_counts_are_all_zero", "test_blocking_calls_along_a_chain"),
    "mpi": ("test_a_rank_whose_counts_are_all_zero", "test_blocking_calls_along_a_chain"),
    "aware-mpi": ("test_async", "test_random_programs"),
}


def is_meant_for(item, name):
    test = item.originalname
    if name in NCCLS and (test in NEED_OVERLAP or item.callspec.params.get("op") == "send_recv"):
        return False
    if ON_STAND_IN and test == "test_sizes_around_boundaries":  # It has no such boundaries.
        return False
    return name in WHOLE_SUITE or test in SAMPLES[name]


@pytest.fixture(scope="package")
def backend(job):
    name = job.setup.backend
    if name in NCCLS:
        return Backend(name, lacks=("tags", "any-source"))
    return next(backend for backend in BACKENDS if backend.name == name)


@pytest.fixture(scope="package")
def pool(job):
    def run(function, *args):
        return job.run(_uploading, job.setup.backend in NCCLS, function, *args)

    return SimpleNamespace(size=job.size, run=run)


def _uploading(comm, on_nccl, function, *args):
    # On NCCL, a ring of sends and receives has to be an exchange.
    as_exchange = mock.patch.object(Planner, "send_recv", Planner.exchange)
    with as_exchange if on_nccl else contextlib.nullcontext():
        return function(Uploading(comm), *args)
