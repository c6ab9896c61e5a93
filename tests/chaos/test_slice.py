from concurrent.futures import ThreadPoolExecutor

from tests.chaos.elastic.scenario import Scenario as ElasticScenario
from tests.chaos.elastic.trial import trials
from tests.chaos.scenario import FAULTS, Scenario
from tests.chaos.trial import run_trial
from tests.support.hosts import unavailable


def test_each_fault_twice():
    scenarios = [Scenario.draw(seed, not unavailable()) for seed in range(2 * len(FAULTS))]
    with ThreadPoolExecutor(3) as jobs:
        verdicts = zip(scenarios, jobs.map(run_trial, scenarios), strict=True)
        problems = [f"{scenario}: {text}" for scenario, v in verdicts for text in v.problems]
    assert not problems, "\n".join(problems)


def test_elastic_jobs_go_on_as_one():
    scenarios = [ElasticScenario.draw(seed, not unavailable()) for seed in range(5)]
    with trials(len(scenarios)) as run, ThreadPoolExecutor(len(scenarios)) as jobs:
        verdicts = zip(scenarios, jobs.map(run, scenarios), strict=True)
        problems = [f"{scenario}: {text}" for scenario, v in verdicts for text in v.problems]
    assert not problems, "\n".join(problems)
