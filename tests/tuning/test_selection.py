"""The tuner's decisions, on made-up times."""

import random

from mixcomm._tools.bench.tuner.selection import TuningPoint, route_by_size, route_for_all_sizes


def decide(times, preference="abc", nbytes=16, noise=lambda: 1):
    def measure(names):
        return {name: times[name] * noise() for name in names}

    point = TuningPoint("all_reduce", nbytes, preference, measure(times))
    while shortlist := point.shortlist():
        point.repeats.append(measure(shortlist))
    return point


def test_the_preferred_backend_wins_a_tie_and_nothing_more():
    assert decide({"a": 105, "b": 100}).best() == "a"
    assert decide({"a": 108, "b": 100}).best() == "b"
    assert decide({"a": 0.6, "b": 0.5}).best() == "a"
    assert decide({"a": 200, "b": 103, "c": 100}).best() == "b"


def test_only_near_ties_are_repeated():
    assert decide({"a": 1, "b": 2000}).repeats == []
    repeats = decide({"a": 100, "b": 101, "c": 200}).repeats
    assert [list(repeat) for repeat in repeats] == [["a", "b", "c"], ["a", "b", "c"], ["a", "b"]]


def test_a_few_fast_repeats_do_not_replace_the_preferred_backend():
    point = TuningPoint("all_reduce", 16, "ab", {"a": 130, "b": 100})
    while point.shortlist():
        point.repeats.append({"a": 130 if len(point.repeats) < 5 else 100, "b": 100})
    assert point.best() == "a"


def test_a_stall_in_the_screening_does_not_eliminate_the_best_of_a_neighbouring_size():
    point = TuningPoint("all_reduce", 16, "ab", {"a": 4000, "b": 300})
    while shortlist := point.shortlist(exempt="a"):
        point.repeats.append({name: {"a": 20, "b": 300}[name] for name in shortlist})
    assert point.best() == "a"


def test_noise_neither_replaces_an_equal_nor_hides_a_better_one():
    draw = random.Random(0)

    def noise():
        return draw.lognormvariate(0, 0.08) * (2 if draw.random() < 0.05 else 1)

    def wins_of_b(us):
        return sum(decide({"a": 100, "b": us}, noise=noise).best() == "b" for _ in range(500))

    assert wins_of_b(100) <= 20
    assert wins_of_b(75) >= 480


def test_routes():
    times = {16: (1, 100), 64: (10, 12), 128: (30, 20), 512: (120, 80)}
    points = [decide({"a": a, "b": b}, "ba", nbytes) for nbytes, (a, b) in times.items()]
    assert route_by_size(points) == [(96, "a"), (None, "b")]
    assert route_for_all_sizes(points) == [(None, "a")]
    assert route_for_all_sizes(points[1:]) == [(None, "b")]
