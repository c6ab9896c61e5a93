"""The finding that communication sets a run's pace, with the remedies and what each would gain."""

from collections.abc import Iterator
from typing import NamedTuple

from mixcomm._bandwidth import bus_factor
from mixcomm._tools.doctor.facts import CallSeries, Facts, Run, Traffic
from mixcomm._tools.doctor.findings.base import SAFE_CODEC, Evidence, Finding
from mixcomm._tools.doctor.findings.network import FILLS_THE_NIC
from mixcomm._tools.doctor.findings.optimizations import FUSING
from mixcomm._tools.doctor.steps import REDUCTIONS
from mixcomm._tools.units import duration, rate
from mixcomm.compress._codecs import BLOCK, CODECS
from mixcomm.settings import DEFAULT_TCP_STREAMS

BOUND = 0.25  # The share of exposed communication from which a run counts as bound by it.
_LEAST_RUN_US = 1e6
_WORTHWHILE = 0.05  # The share of the time that a remedy must save.
_SMALL_BYTES = 16 << 10  # Up to here, a call takes as long as an empty one.
_FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# From `benchmarks/compression.py` on one host: the plain bytes that an all-reduce's codec gets
# through, and what a compressed call costs besides. A GPU's rate is a cautious guess.
_CODEC_BYTES_PER_US = {"cpu": 2_200, "cuda": 50_000}
_CODEC_CALL_US = 200
_BACKWARD = 2 / 3  # Of a step's computing. Only that part can hide the gradients' transfer.


class _Calls(NamedTuple):
    series: CallSeries
    traffic: Traffic


class _Remedy(NamedTuple):
    action: str
    switch: str
    time: float | None
    """As a share of today's. None if a trace cannot tell."""
    caution: str = ""


def communication_bound(facts: Facts) -> Iterator[Finding]:
    calls = [_Calls(series, series.traffic) for series in facts.series if series.traffic]
    if not (facts.complete and calls and (run := facts.run) and run.mean.exposed >= BOUND):
        return
    if not run.steps and (facts.stalls or run.counted_us < _LEAST_RUN_US):
        return  # It ended before it had a pace.
    main = max(calls, key=lambda each: each.traffic.share)
    link_GBps = _link_rate(main)
    verdicts = [_compression(facts, run, calls), _streams(facts, main, link_GBps)]
    verdicts += [*_overlap(run, calls), *_fusion(facts)]
    remedies = [each for each in verdicts if isinstance(each, _Remedy)]
    remedies.sort(key=lambda remedy: remedy.time or 1)
    remedies = remedies or [_half_the_traffic(run, main)]

    evidence: Evidence = {"exposed_share": run.mean.exposed, "link_GBps": link_GBps}
    evidence |= {"op": main.series.op, "bytes": main.series.bytes}
    if remedies[0].switch:
        evidence["switch"] = "; ".join(remedies[0].switch.splitlines())
    if run.step_us and remedies[0].time:
        evidence |= {"step_us": run.step_us, "predicted_step_us": remedies[0].time * run.step_us}
    useless = " ".join(each for each in verdicts if isinstance(each, str))
    advice = (f"{at}. {_describe(remedy, run)}" for at, remedy in enumerate(remedies, 1))
    summary = f"{_cause(run, main, link_GBps)} {useless}".strip()
    yield Finding("communication-bound", [], summary, evidence, "\n".join(advice))


def _link_rate(calls: _Calls) -> float:
    """What a host's link carries each way; within a host, the bus bandwidth."""
    op, ranks, hosts = calls.series.op, calls.traffic.ranks, calls.traffic.hosts
    factor = bus_factor(op, hosts if hosts > 1 else ranks)
    # Other calls send a host's data once for all its ranks, unless they go rank by rank.
    if hosts > 1 and op == "all_to_all":
        factor *= ranks / hosts
    elif calls.series.backend in ("tcp", "gloo"):
        factor = bus_factor(op, ranks)
    return factor * calls.traffic.bytes_per_us / 1e3


def _cause(run: Run, main: _Calls, link_GBps: float) -> str:
    series, across = main.series, main.traffic.hosts > 1
    if series.bytes <= _SMALL_BYTES and not main.traffic.codec:
        cause = "the number of its calls"
        pace = f"Each takes {duration(series.typical_transfer_us)}, nearly all of it latency."
    elif across:
        cause, pace = "its network", f"The link between hosts carries {rate(link_GBps)}."
    else:
        cause, pace = "communication within a host", f"The ranks exchange {rate(link_GBps)}."
    return (
        f"The job is bound by {cause}: {run.mean.exposed:.0%} of its time is exposed "
        f"communication.\nThe costliest call is {series.located}. {pace}"
    )


def _describe(remedy: _Remedy, run: Run) -> str:
    gain = "`mixcomm doctor` on these hosts measures the gain."
    if remedy.time:
        before = run.step_us or run.counted_us
        gain = (
            f"{'A step' if run.step_us else 'The run'} should take about "
            f"{duration(before * remedy.time, 2)} instead of {duration(before)}."
        )
    sentences = f"{remedy.action}. {gain} {remedy.caution}".strip()
    return "\n   ".join([sentences, *remedy.switch.splitlines()])


def _compression(facts: Facts, run: Run, calls: list[_Calls]) -> _Remedy | str:
    """A remedy, or the sentence that says why it is none."""
    used = {each.traffic.codec for each in calls} - {""}
    if not any(each.traffic.hosts > 1 for each in calls):
        if used:
            action = "Stop compressing, which only costs time within one host"
            if any(each.traffic.codec and each.traffic.wrapper for each in calls):
                caution = "Also remove any codec that the script itself names."
                return _Remedy(action, "MIXCOMM_COMPRESS=off", None, caution)
            return _Remedy(action, "", None)
        return "Compression would not help, because no data leaves the host."
    if used & {"1bit", "int4"}:
        return "More compression would not be safe for training."
    codec = "int4" if SAFE_CODEC in used else SAFE_CODEC
    if not (chosen := [each for each in calls if _ratio(each, codec) > 1]):
        return "Compression would not help: it applies only to large sums of 16 or 32-bit floats."

    plain = sum(each.traffic.share for each in chosen)
    coding = sum(_coding_share(each, facts.device, run) for each in chosen)
    sending = sum(each.traffic.share / _ratio(each, codec) for each in chosen)
    count = sum(each.traffic.calls for each in chosen)
    # The codec works while earlier segments travel.
    packed = max(coding, sending) + count * _CODEC_CALL_US / run.counted_us
    exposed = run.mean.exposed - (plain - packed)
    if run.mean.hidden > _WORTHWHILE:
        # A step's last call overlaps nothing, and the codec takes its time from the computing.
        last = packed / max(count * (run.step_us or 0) / run.counted_us, 1)
        exposed = max(exposed, last, 0 if used else coding)
    if (time := 1 - run.mean.exposed + max(exposed, 0)) > 1 - _WORTHWHILE:
        return "Compression would not help, because it would cost about what it saves."
    return _switch(max(chosen, key=lambda each: each.traffic.share), codec, time)


def _ratio(calls: _Calls, codec: str) -> float:
    """How many times fewer bytes would cross between hosts, where `codec` is safe for them."""
    series, traffic = calls
    if traffic.hosts < 2:
        return 1
    if traffic.codec:
        weights = traffic.wrapper == "fsdp2" and series.op == "all_gather"
        return 1 if weights else CODECS[traffic.codec].block_bytes / CODECS[codec].block_bytes
    if series.op == "all_gather" and traffic.wrapper == "fsdp2":
        codec = SAFE_CODEC
    elif series.op not in REDUCTIONS or traffic.reduction not in ("sum", "avg"):
        return 1
    if series.bytes <= _SMALL_BYTES or traffic.dtype not in _FLOAT_BYTES:
        return 1
    return BLOCK * _FLOAT_BYTES[traffic.dtype] / CODECS[codec].block_bytes


def _coding_share(calls: _Calls, device: str, run: Run) -> float:
    series, traffic = calls
    # Only an all-reduce encodes twice. A compressed one appears as its two halves.
    passes = 1 if series.op == "all_reduce" else 0.5
    plain_bytes = series.bytes * traffic.compression * traffic.calls * passes
    return plain_bytes / _CODEC_BYTES_PER_US[device] / run.counted_us


def _switch(calls: _Calls, codec: str, time: float) -> _Remedy:
    series, traffic = calls
    action = f"Send the gradients as {codec}"
    caution = "It loses precision, so compare the training loss."
    if traffic.wrapper:
        weights = f",weights={SAFE_CODEC}" * (traffic.wrapper == "fsdp2")
        return _Remedy(action, f"MIXCOMM_COMPRESS={codec}{weights}", time, caution)
    name = "CompressedReduceScatter" if series.op == "reduce_scatter" else "CompressedAllReduce"
    op = traffic.reduction if traffic.reduction == "avg" else "sum"
    caution += (
        " Make this once, and call it on the gradients in place of the plain call. Under "
        "torch.distributed, import mixcomm.torch and let comm be mixcomm.torch.communicator(group)."
    )
    if traffic.is_async and not traffic.codec:
        caution += (
            f" If a DDP hook makes the call, drop that hook and set MIXCOMM_COMPRESS={codec}."
        )
    lines = (
        f"from mixcomm.compress import {name}",
        f'reduce = {name}(comm, "{codec}", op="{op}", seed=0)',
    )
    return _Remedy(action, "\n".join(lines), time, caution)


def _streams(facts: Facts, main: _Calls, link_GBps: float) -> _Remedy | str:
    if main.traffic.hosts < 2:
        return "More TCP streams would not help, because these calls use no network."
    if main.series.bytes <= _SMALL_BYTES:
        return "More TCP streams would not help, because a small call uses only one."
    if (nic := facts.nic_GBps) and link_GBps >= FILLS_THE_NIC * nic:
        return f"More TCP streams would not help, because the NIC is rated {rate(nic)}."
    action = "If the network caps each TCP flow, spread the data over more of them"
    if main.series.backend not in ("native", "tcp"):
        on_gpu = facts.device == "cuda"
        return _Remedy(
            action, "mixcomm run --nccl-plugin" if on_gpu else "MIXCOMM_BACKEND=native", None
        )
    if (facts.tcp_streams or DEFAULT_TCP_STREAMS) < DEFAULT_TCP_STREAMS:
        return _Remedy(action, f"MIXCOMM_TCP_STREAMS={DEFAULT_TCP_STREAMS}", None)
    count = facts.tcp_streams or DEFAULT_TCP_STREAMS
    return f"More TCP streams are unlikely to help, because the job already uses {count}."


def _overlap(run: Run, calls: list[_Calls]) -> Iterator[_Remedy]:
    """For reductions that the program itself makes and waits for."""
    blocking = sum(
        traffic.share
        for series, traffic in calls
        if series.op in REDUCTIONS and not (traffic.is_async or traffic.wrapper)
    )
    if (saving := min(blocking, run.mean.exposed, _BACKWARD * run.mean.computing)) >= _WORTHWHILE:
        action = "Start each reduction as soon as its tensor is ready, and wait for it later"
        caution = "That is the best case, and DistributedDataParallel does it by itself."
        yield _Remedy(action, "async_op=True", 1 - saving, caution)


def _fusion(facts: Facts) -> Iterator[_Remedy]:
    if bursts := facts.bursts:
        saving = min((bursts.time_us - bursts.fused_us) / facts.span_us, 0.99)
        if saving >= _WORTHWHILE:
            yield _Remedy(
                "Pass small tensors that are ready together to one call", FUSING, 1 - saving
            )


def _half_the_traffic(run: Run, main: _Calls) -> _Remedy:
    """Where no setting helps."""
    time = 1 - min(main.traffic.share, run.mean.exposed) / 2
    caution = "That is for as many samples. It doubles the batch, so check the learning rate."
    if main.traffic.wrapper == "ddp":
        action = "Exchange half as often, by accumulating the gradients of two batches"
        return _Remedy(action, "with model.no_sync():", time, caution)
    if main.traffic.wrapper:
        return _Remedy("Exchange half as often, by doubling each rank's batch", "", time, caution)
    if main.series.bytes <= _SMALL_BYTES:
        return _Remedy("Make that call half as often", "", time)
    link = ", or get a link that is twice as fast" * (main.traffic.hosts > 1)
    return _Remedy(f"Halve what that call sends, as a narrower dtype would{link}", "", time)
