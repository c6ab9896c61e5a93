"""Diagnosis, on recorded numbers and variations of them."""

import json
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from mixcomm._tools.doctor.facts import (
    CallSeries,
    Facts,
    LinkStats,
    RankInfo,
    VariantTimes,
)
from mixcomm._tools.doctor.findings import diagnose
from mixcomm._tools.doctor.output import write_json

# A probe of three test hosts, of which the second has a slower link.
SAMPLE = json.loads(Path(__file__).with_name("doctor-v1.json").read_text())
MIB = 1 << 20


def recorded():
    meta = SAMPLE["meta"]
    return Facts(
        meta["source"],
        [RankInfo(**place) for place in meta["places"]],
        meta["backends"],
        meta["device"],
        links=[LinkStats(**link) for link in SAMPLE["links"]],
        streams=VariantTimes(**meta["streams"]),
        codecs=[VariantTimes(**timings) for timings in meta["codecs"]],
        rivals=[VariantTimes(**timings) for timings in meta["rivals"]],
        fusion=VariantTimes(**meta["fusion"]),
    )


def facts(hosts=2, **measured):
    places = [RankInfo(host, host, f"node{host}", str(host), [0, 1]) for host in range(hosts)]
    return replace(Facts("trace", places, ["native"], "cpu", span_us=1e6), **measured)


def found(facts, kind):
    return [finding for finding in diagnose(facts) if finding.kind == kind]


def timings(current, nbytes=16 * MIB, **times):
    return VariantTimes(
        "all_reduce", nbytes, current, {k.lstrip("_"): [v] * 3 for k, v in times.items()}
    )


def test_the_sample_is_diagnosed_and_written_as_it_was(tmp_path):
    write_json(recorded(), diagnose(recorded()), tmp_path / "new.json")
    new = json.loads((tmp_path / "new.json").read_text())

    assert (new["format"], new["version"]) == ("mixcomm-doctor", 1)
    assert new["links"] == SAMPLE["links"]
    assert new["meta"].keys() >= SAMPLE["meta"].keys()
    old = [each for each in SAMPLE["findings"] if each["kind"] != "jitter"]  # Series are not kept.
    for ours, theirs in zip(new["findings"], old, strict=True):
        assert ours.keys() == {"kind", "ranks", "summary", "evidence", "advice"}
        assert (ours["kind"], ours["ranks"]) == (theirs["kind"], theirs["ranks"])
        if ours["kind"] == "compression-pays":  # The sample has the advice to use 1bit.
            assert ours["evidence"]["predicted_gain"] == theirs["evidence"]["gain_int8"]
        else:
            assert ours["evidence"] == pytest.approx(theirs["evidence"])


@pytest.mark.parametrize(
    ("hosts", "link", "blamed"),
    [
        (4, lambda pair: (30, 1 + 0.1 * sum(pair)), []),
        (2, lambda pair: (30, 0.001), []),
        (3, lambda pair: (30, 0.1 if 0 in pair else 1), [[0]]),
        (4, lambda pair: (30, 0.1 if {1, 3} & set(pair) else 1), [[1], [3]]),
        (4, lambda pair: (30, 0.1 if pair == (1, 2) else 1), [[1, 2]]),
        (3, lambda pair: (5000 if 2 in pair else 30, 1), [[2]]),
        (3, lambda pair: (300 if 2 in pair else 30, 1), []),
    ],
)
def test_slow_links(hosts, link, blamed):
    links = [LinkStats(list(pair), *link(pair)) for pair in combinations(range(hosts), 2)]
    assert [each.ranks for each in found(facts(hosts, links=links), "slow-link")] == blamed


@pytest.mark.parametrize(
    ("current", "gain", "advice"),
    [
        ("1", 4, "Set MIXCOMM_TCP_STREAMS=4 on"),
        ("8", 0.96, "already had with the job's 8 streams"),
        ("gloo", 5, "MIXCOMM_BACKEND=native"),
    ],
)
def test_the_fewest_streams_that_fill_the_link(current, gain, advice):
    streams = timings(current, _1=400, _2=200, _4=100, _8=96, gloo=500)
    (finding,) = found(facts(streams=streams), "flow-limited")

    assert finding.evidence["streams"] == 4
    assert finding.evidence["predicted_gain"] == pytest.approx(gain)
    assert advice in (finding.advice if gain > 1 else finding.summary)
    assert bool(finding.advice) == (gain > 1)


def test_disturbed_rounds_do_not_make_a_full_link_flow_limited():
    streams = VariantTimes("all_reduce", 10**6, "8", {"1": [8e3, 2e4, 3e4], "8": [8e3] * 3})
    places = [replace(place, nic_GBps=0.125) for place in facts().places]
    (finding,) = diagnose(facts(streams=streams, places=places))

    assert finding.kind == "link-saturated"
    assert (finding.evidence["rate_GBps"], finding.evidence["nic_GBps"]) == (0.125, 0.125)
    assert "not full" not in finding.advice


def test_streams_cannot_matter_on_one_host_or_over_rdma():
    assert found(facts(1), "no-tcp")
    assert "RDMA" in found(facts(bypasses_ip=True), "no-tcp")[0].summary
    assert not diagnose(facts(1, complete=False))


def test_an_rdma_card_beside_tcp_is_pointed_out():
    first, second = facts().places
    places = [first, replace(second, rdma_card="mlx5_0")]
    (ours,) = found(facts(places=places), "rdma-unused")
    (mpis,) = found(facts(places=places, backends=["mpi"], uses_ip=True), "rdma-unused")

    assert ours.ranks == [1]
    assert "1 of 2 hosts has an RDMA card (mlx5_0 on node1)" in ours.summary
    assert "MIXCOMM_BACKEND=mpi" in ours.advice
    assert "OMPI_MCA_pml=ucx" in mpis.advice
    for other in ({"backends": ["mpi"]}, {"backends": ["torch-nccl"]}, {"places": places[1:]}):
        assert not found(facts(**{"places": places} | other), "rdma-unused")
    assert not found(facts(), "rdma-unused")


def test_the_safe_codec_is_advised_and_from_which_size():
    codecs = [
        timings("none", size, none=100, bf16=60, int8=int8, int4=20, _1bit=2)
        for size, int8 in [(MIB // 4, 150), (MIB, 50), (4 * MIB, 30)]
    ]
    (finding,) = found(facts(codecs=codecs), "compression-pays")

    assert (finding.evidence["codec"], finding.evidence["from_bytes"]) == ("int8", MIB)
    assert finding.evidence["predicted_gain"] == pytest.approx(100 / 30)
    assert "MIXCOMM_COMPRESS=int8" in finding.advice
    assert "1bit" not in finding.summary + finding.advice
    codecs = [timings("none", none=100, bf16=95, int8=300, _1bit=10)]
    assert [each.advice for each in found(facts(codecs=codecs), "compression-loses")] == [""]


def test_a_backend_must_be_clearly_faster():
    rivals = [timings("gloo", 1024, gloo=900, native=30), timings("gloo", gloo=100, native=90)]
    (finding,) = found(facts(rivals=rivals), "wrong-backend")

    assert (finding.evidence["faster_backend"], finding.evidence["predicted_gain"]) == (
        "native",
        30,
    )
    assert "mixcomm tune" in finding.advice
    assert not diagnose(facts(rivals=rivals[1:]))


def series(wait=0.0, transfer=100.0, late=1):
    arrays = (np.resize(np.array(each), 100) for each in (late, wait, transfer))
    return [CallSeries("all_to_all", "native", MIB, *arrays)]


@pytest.mark.parametrize(
    ("calls", "blamed"),
    [
        (series(wait=20e3), [[1]]),
        (series(wait=[1e3, 9e3, 5e3], late=[0, 1]), [[0, 1]]),
        (series(wait=[0] * 9 + [50e3]), [[1]]),
        (series(wait=[5e6] + [10] * 99), []),
        (series(wait=[0] * 8 + [8e3], late=[0, 1]), []),
        (series(wait=2e3, transfer=140e3), []),
    ],
    ids=["always", "in turn", "once a step", "at the start", "scheduling", "a slow link"],
)
def test_stragglers(calls, blamed):
    assert [each.ranks for each in diagnose(facts(series=calls))] == blamed


def test_jitter_sets_warm_up_apart():
    assert not diagnose(facts(series=series(transfer=[9e5, 2e5] + [1e3] * 98)))
    (finding,) = diagnose(facts(series=series(transfer=[9e5] + [1e3, 1e3, 9e3] * 33)))

    assert (finding.kind, finding.ranks) == ("jitter", [])
    assert (finding.evidence["warm_up_calls"], finding.evidence["max_us"]) == (1, 9e3)


@pytest.mark.parametrize(
    ("cores", "others", "blamed"),
    [
        ([[0], [1], [2]], {}, []),
        ([[0, 1]] * 3, {}, [[0, 1, 2]]),
        ([[0], [0], [1, 2, 3]], {}, [[0, 1]]),
        ([[0, 1, 2, 3]] * 2, {"threads": 4}, [[0, 1]]),
        ([[0, 1, 2, 3]] * 2, {"cpu_quota": 1.0}, [[0, 1]]),
    ],
)
def test_oversubscription(cores, others, blamed):
    places = [RankInfo(rank, 0, "node", "m", mask, **others) for rank, mask in enumerate(cores)]
    assert [each.ranks for each in found(facts(places=places), "oversubscribed")] == blamed
