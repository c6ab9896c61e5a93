"""Saving and loading the errors, and what is refused."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch

from mixcomm.compress import CompressedAllReduce
from tests.compress.test_results import errors_of, noise


def resume(comm, codec):
    unbroken, resumed = (CompressedAllReduce(comm, codec) for _ in range(2))
    resumed.load_state_dict(unbroken.state_dict())
    unbroken(noise(3001, comm.rank), async_op=True)
    torch.save(unbroken.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    unbroken(x := noise(3001, comm.rank, 1))
    resumed(y := noise(3001, comm.rank, 1))
    assert (x == y).all()


@pytest.mark.parametrize("hosts", [(3,), (2, 3)])
@pytest.mark.parametrize("codec", ["1bit", "bf16"])
def test_resuming_is_bit_for_bit(layout, hosts, codec):
    layout(*hosts).run(resume, codec)


def load_the_sample(comm):
    state = torch.load(Path(__file__).with_name("state-v1.pt"), weights_only=True)
    loaded, fresh = (CompressedAllReduce(comm, "1bit") for _ in range(2))
    x = np.linspace(-1, 2 + comm.rank, 600, dtype=np.float32)
    fresh(x.copy())
    if (comm.rank, comm.size) == (0, 2):
        loaded.load_state_dict(state)
        np.testing.assert_allclose(errors_of(loaded), errors_of(fresh), atol=1e-6)
    else:
        with pytest.warns(UserWarning, match="errors were reset.* rank 0 of 2, and this is rank"):
            fresh.load_state_dict(state)
        assert fresh.state_dict()["worker_error"] is None
    fresh(x)
    assert np.isfinite(x).all()


@pytest.mark.parametrize("size", [2, 3])
def test_the_sample_loads_on_its_own_rank_and_resets_the_others(layout, size):
    layout(size).run(load_the_sample)


def refusals(comm):
    with pytest.raises(ValueError, match="'2bit' is not one of 1bit, int4, int8, bf16, fp16"):
        CompressedAllReduce(comm, "2bit")
    with pytest.raises(ValueError, match="op='max'"):
        CompressedAllReduce(comm, "int8", op="max")
    with pytest.raises(TypeError, match="Communicator, not NoneType"):
        CompressedAllReduce(None, "int8")

    all_reduce = CompressedAllReduce(comm, "int8")
    all_reduce(x := noise(600, comm.rank))
    state, before = all_reduce.state_dict(), errors_of(all_reduce)
    with pytest.raises(ValueError, match=r"599 elements.* 600"):
        all_reduce(x[1:])
    with pytest.raises(TypeError, match="dtype float64"):
        all_reduce(np.ones(600))
    with pytest.raises(ValueError, match="backend='fast'"):
        all_reduce(x, backend="fast")
    for change, message in [
        ({"format": "other"}, "not a state"),
        ({"version": 2}, "version 2"),
        ({"codec": "1bit"}, "codec='1bit'"),
        ({"op": "avg"}, "op='avg'"),
        ({"count": 5}, "5 elements"),
        ({"server_error": torch.ones(1)}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            all_reduce.load_state_dict(state | change)
    assert torch.equal(errors_of(all_reduce), before)
    all_reduce(x)


def test_what_is_refused_does_no_harm(layout):
    layout(2).run(refusals)
