"""The vote on who is left, in every order of events. tests/core/consensus.cpp has the model.

These are the configurations that take a second or two. For larger ones, build it as it says, and:

    consensus ranks=3 deaths=-1 suspicions=-1 withdrawals=-1 noes=-1
    consensus ranks=4 deaths=-1
    consensus ranks=4 deaths=1 cut=8
    consensus ranks=5 deaths=1
    consensus ranks=5 deaths=2 mortal=3 cut=24 crossing=2 hasty=1
    consensus ranks=5 deaths=3 mortal=7 cut=24 crossing=2 walks=350000 seed=1
    consensus ranks=5 deaths=-1 suspicions=-1 withdrawals=-1 noes=-1 walks=1000000 seed=1
"""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ANY_FAULTS = "deaths=-1 suspicions=-1 withdrawals=-1 noes=-1"
# Ranks 0 to 2 may decide without 3 and 4, who then hear that 0 and 1 have died.
DEAD_RIVALS = "ranks=5 deaths=2 mortal=3 cut=24 crossing=2 hasty=1 walks=5000"
CONFIGURATIONS = [
    f"ranks=2 {ANY_FAULTS}",
    f"ranks=3 learners=4 {ANY_FAULTS}",
    "ranks=3 deaths=-1 noes=-1",
    "ranks=3 deaths=-1 suspicions=-1",
    "ranks=3 deaths=-1 cut=1",
    "ranks=3 deaths=-1 cut=1 crossing=0",
    "ranks=4 deaths=1",
    "ranks=4 cut=8",
    "ranks=4 cut=12 crossing=0",
    # Ranks 0 and 1 may decide, tell only the learner and die, and rank 2 then decides otherwise.
    "ranks=4 learners=8 deaths=2 mortal=3 cut=4 crossing=2 hasty=1",
    DEAD_RIVALS,
    "ranks=5 deaths=-1 cut=16 walks=5000",
    f"ranks=5 {ANY_FAULTS} walks=5000",
]


# It is one test, so that parallel workers do not each compile the checker.
@pytest.mark.slow
def test_ranks_agree_in_every_order_of_events(tmp_path):
    checker = tmp_path / "consensus"
    sources = ["tests/core/consensus.cpp", "csrc/control/consensus.cpp"]
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-Icsrc"]
    subprocess.run([*compiler, *sources, "-o", checker], cwd=ROOT, check=True)

    def check(configuration):
        return subprocess.run([checker, *configuration.split()], capture_output=True, text=True)

    for configuration in CONFIGURATIONS:
        result = check(configuration)
        assert result.returncode == 0, f"{configuration}\n{result.stdout}{result.stderr}"
    # The checker must be able to fail: here, news of a death overtakes what the rank has sent.
    assert "ranks act on different outcomes" in check(f"{DEAD_RIVALS} lossy=1").stdout
