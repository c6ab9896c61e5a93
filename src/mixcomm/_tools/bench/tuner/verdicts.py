"""From noisy times to routes that stay the same from run to run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, geometric_mean, median

from mixcomm._runtime.routing import Range

# A backend this close to the fastest ties with it. That leaves room for error within the 10% or
# 0.3 us by which `auto` may trail the best.
_TIE_RATIO, _TIE_US = 1.06, 0.15
# Where heats disagree, a tie in this share of them is enough, unless the medians are far apart.
_TYING_SHARE, _FAR_APART = 1 / 3, 1.15
# A backend that never came this close to the fastest is not measured again: after the screening,
# which is short and rough, and after two heats. The favourite gets more room, and an upset takes
# every heat: a virtual machine can favour one library by 30% for seconds on end.
_FIRST_CUT, _CUT, _FAVOURITES_CUT = 2.5, 1.2, 1.5
_CONVINCING_HEATS = 3
MOST_HEATS = 15

Times = Mapping[str, float]
"""Microseconds a call, by backend."""


@dataclass
class Contest:
    """One op at one size: a screening of all backends, then heats among those that may win."""

    op: str
    nbytes: int
    preference: Sequence[str]
    """The candidates. Of those that tie, the first wins."""
    screening: Times = field(default_factory=dict)
    heats: list[Times] = field(default_factory=list)

    def times(self) -> Times:
        """The machine's speed drifts between heats, so only ratios within one are compared."""
        fastest = median(min(heat.values()) for heat in self.heats or [self.screening])
        ratios = _ratios([self.screening]) | _ratios(self.heats)
        return {name: median(each) * fastest for name, each in ratios.items()}

    def winner(self) -> str:
        heats = self.heats or [self.screening]
        times = {name: us for name, us in self.times().items() if name in heats[-1]}
        leader = min(times, key=times.__getitem__)

        def ties(name: str) -> bool:
            duels = [_ties(h[name], h[leader]) for h in heats if name in h and leader in h]
            near = _ties(times[name], times[leader], _FAR_APART)
            return near and fmean(duels) >= _TYING_SHARE

        return next(name for name in self.preference if name in times and ties(name))

    def rivals(self, seeded: Collection[str] = ()) -> list[str]:
        """Whom the next heat should measure: nobody, once the winner is clear.

        A bad screening alone does not put out those that are `seeded`.
        """
        heats, winner, favourite = self.heats, self.winner(), self.preference[0]
        screened, raced = _ratios([self.screening]), _ratios(heats)

        def may_win(name: str) -> bool:
            if len(ratios := raced.get(name, [])) >= 2:
                return min(ratios) < (_FAVOURITES_CUT if name == favourite else _CUT)
            return name in seeded or min(ratios or screened[name]) < _FIRST_CUT

        rivals = [name for name in self.screening if name == winner or may_win(name)]
        unanimous = all(_first_of_the_fastest(heat, self.preference) == winner for heat in heats)
        convinced = unanimous and all(len(raced.get(n, [])) >= _CONVINCING_HEATS for n in rivals)
        convinced &= winner == favourite or favourite not in rivals
        return [] if convinced or len(rivals) == 1 or len(heats) >= MOST_HEATS else rivals

    def in_running_order(self, backends: Sequence[str]) -> list[str]:
        """Each heat starts with another backend, since going first is not always fair."""
        first = len(self.heats) % len(backends)
        return [*backends[first:], *backends[:first]]

    def disqualify(self, backend: str) -> None:
        """Those that only `backend` had put out get another chance."""
        self.screening = {name: us for name, us in self.screening.items() if name != backend}
        self.heats = []


def route_by_size(contests: Sequence[Contest]) -> list[Range]:
    """Change backend halfway between two sizes whose winners differ. Smallest size first."""
    changes = [
        Range((smaller.nbytes + larger.nbytes) // 2, smaller.winner())
        for smaller, larger in pairwise(contests)
        if smaller.winner() != larger.winner()
    ]
    return [*changes, Range(None, contests[-1].winner())]


def route_for_all_sizes(contests: Sequence[Contest]) -> list[Range]:
    """The one backend with the least geometric mean of its times."""
    times = [contest.times() for contest in contests]
    able = [name for name in times[0] if all(name in each for each in times)]
    means = {name: geometric_mean(each[name] for each in times) for name in able}
    return [Range(None, _first_of_the_fastest(means, contests[0].preference))]


def _first_of_the_fastest(times: Times, preference: Sequence[str]) -> str:
    fastest = min(times.values())
    return next(name for name in preference if name in times and _ties(times[name], fastest))


def _ties(us: float, fastest: float, ratio: float = _TIE_RATIO) -> bool:
    return us <= max(fastest * ratio, fastest + _TIE_US)


def _ratios(heats: Sequence[Times]) -> dict[str, list[float]]:
    """Each backend's times over the fastest of the same heat."""
    ratios: dict[str, list[float]] = {}
    for heat in heats:
        for name, us in heat.items():
            ratios.setdefault(name, []).append(us / min(heat.values()))
    return ratios
