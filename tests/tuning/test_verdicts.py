"""The tuner's decisions, on made-up times."""

import random

from mixcomm._tools.bench.tuner.verdicts import Contest, route_by_size, route_for_all_sizes


def decide(times, preference="abc", nbytes=16, noise=lambda: 1):
    def measure(names):
        return {name: times[name] * noise() for name in names}

    contest = Contest("all_reduce", nbytes, preference, measure(times))
    while rivals := contest.rivals():
        contest.heats.append(measure(rivals))
    return contest


def test_the_favourite_wins_a_tie_and_nothing_more():
    assert decide({"a": 105, "b": 100}).winner() == "a"
    assert decide({"a": 108, "b": 100}).winner() == "b"
    assert decide({"a": 0.6, "b": 0.5}).winner() == "a"
    assert decide({"a": 200, "b": 103, "c": 100}).winner() == "b"


def test_only_close_contests_are_repeated():
    assert decide({"a": 1, "b": 2000}).heats == []
    heats = decide({"a": 100, "b": 101, "c": 200}).heats
    assert [list(heat) for heat in heats] == [["a", "b", "c"], ["a", "b", "c"], ["a", "b"]]


def test_a_lucky_spell_does_not_unseat_the_favourite():
    contest = Contest("all_reduce", 16, "ab", {"a": 130, "b": 100})
    while contest.rivals():
        contest.heats.append({"a": 130 if len(contest.heats) < 5 else 100, "b": 100})
    assert contest.winner() == "a"


def test_a_stall_in_the_screening_does_not_put_out_a_neighbours_winner():
    contest = Contest("all_reduce", 16, "ab", {"a": 4000, "b": 300})
    while rivals := contest.rivals(seeded="a"):
        contest.heats.append({name: {"a": 20, "b": 300}[name] for name in rivals})
    assert contest.winner() == "a"


def test_noise_neither_unseats_an_equal_nor_hides_a_better_one():
    draw = random.Random(0)

    def noise():
        return draw.lognormvariate(0, 0.08) * (2 if draw.random() < 0.05 else 1)

    def wins_of_b(us):
        return sum(decide({"a": 100, "b": us}, noise=noise).winner() == "b" for _ in range(500))

    assert wins_of_b(100) <= 20
    assert wins_of_b(75) >= 480


def test_routes():
    times = {16: (1, 100), 64: (10, 12), 128: (30, 20), 512: (120, 80)}
    contests = [decide({"a": a, "b": b}, "ba", nbytes) for nbytes, (a, b) in times.items()]
    assert route_by_size(contests) == [(96, "a"), (None, "b")]
    assert route_for_all_sizes(contests) == [(None, "a")]
    assert route_for_all_sizes(contests[1:]) == [(None, "b")]
