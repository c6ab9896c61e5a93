"""From noisy times to routes that stay the same from run to run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, geometric_mean, median

from mixcomm._runtime.routing import Range

# A backend this close to the fastest ties with it. That leaves room for error within the 10% or
# 0.3 us by which `auto` may trail the best.
_TIE_RATIO, _TIE_US = 1.06, 0.15
# Where repeats disagree, a tie in this share of them is enough, unless the medians are far apart.
_TYING_SHARE, _FAR_APART = 1 / 3, 1.15
# A backend that never came this close to the fastest is not measured again: after the screening,
# which is short and rough, and after two repeats. The preferred one gets more room, and a change
# takes every repeat: a virtual machine can favour one library by 30% for seconds on end.
_FIRST_CUT, _CUT, _PREFERRED_CUT = 2.5, 1.2, 1.5
_DECISIVE_REPEATS = 3
MOST_REPEATS = 15

BackendTimes = Mapping[str, float]
"""Microseconds a call, by backend."""


@dataclass
class TuningPoint:
    """One op at one size: a screening of all backends, then repeats of those that may be best."""

    op: str
    nbytes: int
    preference: Sequence[str]
    """The candidates. Of those that tie, the first wins."""
    screening: BackendTimes = field(default_factory=dict)
    repeats: list[BackendTimes] = field(default_factory=list)

    def times(self) -> BackendTimes:
        """The machine's speed drifts between repeats, so only ratios within one are compared."""
        fastest = median(min(repeat.values()) for repeat in self.repeats or [self.screening])
        ratios = _ratios([self.screening]) | _ratios(self.repeats)
        return {name: median(each) * fastest for name, each in ratios.items()}

    def best(self) -> str:
        repeats = self.repeats or [self.screening]
        times = {name: us for name, us in self.times().items() if name in repeats[-1]}
        fastest = min(times, key=times.__getitem__)

        def ties(name: str) -> bool:
            tied = [_ties(h[name], h[fastest]) for h in repeats if name in h and fastest in h]
            near = _ties(times[name], times[fastest], _FAR_APART)
            return near and fmean(tied) >= _TYING_SHARE

        return next(name for name in self.preference if name in times and ties(name))

    def shortlist(self, exempt: Collection[str] = ()) -> list[str]:
        """What the next repeat should measure: nothing, once the best is clear.

        A bad screening alone does not eliminate those that are `exempt`.
        """
        repeats, best, preferred = self.repeats, self.best(), self.preference[0]
        screened, repeated = _ratios([self.screening]), _ratios(repeats)

        def may_be_best(name: str) -> bool:
            if len(ratios := repeated.get(name, [])) >= 2:
                return min(ratios) < (_PREFERRED_CUT if name == preferred else _CUT)
            return name in exempt or min(ratios or screened[name]) < _FIRST_CUT

        shortlist = [name for name in self.screening if name == best or may_be_best(name)]
        unanimous = all(
            _first_of_the_fastest(repeat, self.preference) == best for repeat in repeats
        )
        decided = unanimous and all(
            len(repeated.get(n, [])) >= _DECISIVE_REPEATS for n in shortlist
        )
        decided &= best == preferred or preferred not in shortlist
        return [] if decided or len(shortlist) == 1 or len(repeats) >= MOST_REPEATS else shortlist

    def rotated(self, backends: Sequence[str]) -> list[str]:
        """Each repeat starts with another backend, since going first is not always fair."""
        first = len(self.repeats) % len(backends)
        return [*backends[first:], *backends[:first]]

    def drop(self, backend: str) -> None:
        """Those that only `backend` had eliminated are measured again."""
        self.screening = {name: us for name, us in self.screening.items() if name != backend}
        self.repeats = []


def route_by_size(points: Sequence[TuningPoint]) -> list[Range]:
    """Change backend halfway between two sizes whose best ones differ. Smallest size first."""
    changes = [
        Range((smaller.nbytes + larger.nbytes) // 2, smaller.best())
        for smaller, larger in pairwise(points)
        if smaller.best() != larger.best()
    ]
    return [*changes, Range(None, points[-1].best())]


def route_for_all_sizes(points: Sequence[TuningPoint]) -> list[Range]:
    """The one backend with the least geometric mean of its times."""
    times = [point.times() for point in points]
    able = [name for name in times[0] if all(name in each for each in times)]
    means = {name: geometric_mean(each[name] for each in times) for name in able}
    return [Range(None, _first_of_the_fastest(means, points[0].preference))]


def _first_of_the_fastest(times: BackendTimes, preference: Sequence[str]) -> str:
    fastest = min(times.values())
    return next(name for name in preference if name in times and _ties(times[name], fastest))


def _ties(us: float, fastest: float, ratio: float = _TIE_RATIO) -> bool:
    return us <= max(fastest * ratio, fastest + _TIE_US)


def _ratios(repeats: Sequence[BackendTimes]) -> dict[str, list[float]]:
    """Each backend's times over the fastest of the same repeat."""
    ratios: dict[str, list[float]] = {}
    for repeat in repeats:
        for name, us in repeat.items():
            ratios.setdefault(name, []).append(us / min(repeat.values()))
    return ratios
