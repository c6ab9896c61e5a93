from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.chaos.scenario import FAULTS, Scenario
from tests.chaos.trial import run_trial
from tests.support.hosts import unavailable
from tests.support.scripts import run_script


def test_each_fault_twice():
    scenarios = [Scenario.draw(seed, not unavailable()) for seed in range(2 * len(FAULTS))]
    with ThreadPoolExecutor(3) as jobs:
        verdicts = zip(scenarios, jobs.map(run_trial, scenarios), strict=True)
        problems = [f"{scenario}: {text}" for scenario, v in verdicts for text in v.problems]
    assert not problems, "\n".join(problems)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_elastic_jobs_go_on_as_one():
    """In an interpreter of its own, since its fork server must import more than the pools'."""
    source = """
        from tests.chaos.__main__ import plant_in_elastic_jobs
        raise SystemExit(plant_in_elastic_jobs(range(5), at_once=5))
    """
    root = str(Path(__file__).parents[2])
    (result,) = run_script(source, 1, env={"PYTHONPATH": root}, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
