"""The tuner's time limit, and what it does with disturbed measurements."""

from types import SimpleNamespace

import pytest

from mixcomm._tools.bench.cores import Place
from mixcomm._tools.bench.tuner import budget
from mixcomm._tools.bench.tuner.budget import Budget, BusyMachineError, OutOfTimeError

STARVED = [Place(1, 0, "node", "machine", [0], starved_share=0.5)]


@pytest.fixture
def measuring(monkeypatch):
    """Measurements take 3 s of 20 and return when they end. The machine is busy for a while."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def start(busy_until):
        load = SimpleNamespace(
            read=lambda: clock.now,
            starved_since=lambda start: STARVED * (start + clock.now < 2 * busy_until),
        )
        allowed = Budget(SimpleNamespace(load=load, max_over_ranks=list), 20)

        def measure():
            allowed.check()
            clock.now += 3
            return clock.now

        return lambda: allowed.undisturbed(measure)

    return start


def test_disturbed_measurements_are_made_again_until_time_is_up(measuring):
    measure = measuring(busy_until=6)
    assert [measure() for _ in range(5)] == [9, 12, 15, 18, 21]
    with pytest.raises(OutOfTimeError):
        measure()


def test_lasting_load_ends_the_tuning(measuring):
    with pytest.raises(BusyMachineError, match="rank 1 waited for a core 50% of the time"):
        measuring(busy_until=100)()
