"""The decoding example gives the same tokens on mixcomm, on Gloo and on one rank."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.examples.test_training import EXAMPLES, load
from tests.support.pool import RankPool
from tests.torch_front.worlds import join

SMALL = "--layers 2 --width 32 --heads 4 --mlp-width 48 --vocabulary 100 --batch 3 --prompt 5"


@pytest.fixture(scope="module")
def pool():
    with RankPool(2) as ranks:
        yield ranks


def prepare(flags="", group=None):
    example = load("decode")
    args = example.new_parser().parse_args(f"{SMALL} {flags}".split())
    return example.Llama(args, group), example.random_prompt(args)


def generate(model, prompt, count=12):
    first = model.prefill(prompt)
    return torch.cat([first, model.decode(first, prompt.shape[1], count)], 1)


def against_one_rank(comm, backend):
    join(comm, backend)
    alone, _ = dist.new_subgroups(1)
    (split, prompt), (whole, _) = prepare(), prepare(group=alone)
    assert 2 * split.blocks[0].mlp.down.numel() == whole.blocks[0].mlp.down.numel()
    torch.testing.assert_close(split(prompt), whole(prompt))
    tokens = generate(split, prompt)
    assert tokens.tolist() == generate(whole, prompt).tolist()
    assert len(tokens.unique()) > 10
    comm.barrier()


@pytest.mark.parametrize("backend", ["mixcomm", "gloo"])
def test_two_ranks_decode_what_one_does(pool, backend):
    pool.run(against_one_rank, backend)


def without_the_cache(comm):
    join(comm)
    model, text = prepare()
    for token in generate(model, text).split(1, 1):
        assert model.prefill(text).tolist() == token.tolist()
        text = torch.cat([text, token], 1)


def test_the_cache_changes_no_token(pool):
    pool.run(without_the_cache)


def bad_flags(comm):
    join(comm)
    for flags, text in [
        ("--heads 32", "not a multiple of twice --heads"),
        ("--heads 1", "--heads 1 is not a multiple of the 2 ranks"),
        ("--mlp-width 7", "--mlp-width 7 is not"),
        ("--vocabulary 99", "--vocabulary 99 is not"),
    ]:
        with pytest.raises(SystemExit, match=text):
            prepare(flags)


def test_impossible_shapes_are_explained(pool):
    pool.run(bad_flags)


def test_the_command_line():
    command = [sys.executable, "-m", "mixcomm", "run", "-np", "2", EXAMPLES / "decode.py"]
    result = subprocess.run(
        [*command, *SMALL.split(), "--tokens", "4"],
        env={name: value for name, value in os.environ.items() if not name.startswith("MIXCOMM_")},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (result.returncode, result.stderr) == (0, "")
    *sequences, speed = result.stdout.splitlines()
    assert [len(line.split()) for line in sequences] == [5, 5, 5]
    assert speed.endswith(" tokens a second")
