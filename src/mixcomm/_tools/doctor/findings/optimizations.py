"""Findings about what a change to the job would gain."""

from collections.abc import Iterator

from mixcomm._tools.bench.sizes import format_size
from mixcomm._tools.doctor.facts import Facts
from mixcomm._tools.doctor.findings.base import SAFE_CODEC, Evidence, Finding, prediction
from mixcomm._tools.units import duration

# Gains below these are not worth the change, or may be noise.
_BACKEND_GAIN, _FUSION_GAIN, _CODEC_GAIN = 1.3, 1.5, 1.15
# In order of preference. Gradients may overflow fp16, and 1bit needs an optimizer of its own.
_SAFE_CODECS = (SAFE_CODEC, "bf16")
FUSING = "comm.all_reduce_many([...])"
_SHARE_OF_RUN = 0.05


def wrong_backend(facts: Facts) -> Iterator[Finding]:
    faster = [
        (timings, variant)
        for timings in facts.rivals
        if timings.is_faster(variant := min(timings.times_us, key=timings.time_us), _BACKEND_GAIN)
    ]
    if not faster:
        return
    timings, variant = max(faster, key=lambda pair: pair[0].gain(pair[1]))
    gains = "; ".join(
        f"{each.op} of {format_size(each.bytes)} is {each.gain(name):.1f}x as fast on {name} "
        f"as on {each.current}"
        for each, name in faster[:3]
    )
    advice = "Run `mixcomm tune` under the job's launcher, and set MIXCOMM_TUNING as it says"
    if [name for _, name in faster] == [variant] * len(facts.rivals):
        advice = f"Set MIXCOMM_BACKEND={variant}, or run `mixcomm tune` to choose by call and size"
    yield Finding(
        "wrong-backend",
        [],
        f"Another backend is faster: {gains}.",
        {
            "op": timings.op,
            "backend": timings.current,
            "faster_backend": variant,
            **prediction(timings, variant),
        },
        f"{advice}.",
    )


def compression(facts: Facts) -> Iterator[Finding]:
    if not facts.codecs:
        return
    longest = facts.codecs[-1]
    gains = {
        variant: longest.gain(variant) for variant in longest.times_us if variant != longest.current
    }
    evidence: Evidence = {f"gain_{codec}": gain for codec, gain in gains.items()}
    size = format_size(longest.bytes)
    if not (safe := [codec for codec in _SAFE_CODECS if codec in gains]):
        return
    if not (paying := [codec for codec in safe if longest.is_faster(codec, _CODEC_GAIN)]):
        codec = max(safe, key=gains.__getitem__)
        yield Finding(
            "compression-loses",
            [],
            f"Compression does not pay: at {size}, {codec} takes "
            f"{1 / gains[codec]:.2f}x the time of a plain all_reduce.",
            {"codec": codec, **prediction(longest, codec), **evidence},
        )
        return
    codec = paying[0]
    start = longest.bytes
    for timings in reversed(facts.codecs):
        if codec not in timings.times_us or not timings.is_faster(codec, _CODEC_GAIN):
            break
        start = timings.bytes
    advice = (
        f"For a DDP or FSDP2 model, set MIXCOMM_COMPRESS={codec}. For other tensors, use "
        "mixcomm.compress.CompressedAllReduce. It loses precision, so compare the training loss."
    )
    if gains.get("int4", 0) >= _CODEC_GAIN * gains[codec]:
        advice += f" If the loss holds, try int4 next, which is {gains['int4']:.1f}x as fast."
    yield Finding(
        "compression-pays",
        [],
        f"Compression pays from {format_size(start)}: {codec} makes an all_reduce of {size} "
        f"{gains[codec]:.1f}x as fast.",
        {"codec": codec, "from_bytes": start, **prediction(longest, codec), **evidence},
        advice,
    )


def small_messages(facts: Facts) -> Iterator[Finding]:
    advice = f"Pass small tensors that are ready together to one {FUSING}."
    if (timings := facts.fusion) and timings.is_faster("fused", _FUSION_GAIN):
        yield Finding(
            "small-messages",
            [],
            f"Small calls are costly here: {format_size(timings.bytes)} in small tensors takes "
            f"{duration(timings.time_us(timings.current))} one by one, and "
            f"{duration(timings.time_us('fused'))} fused.",
            prediction(timings, "fused"),
            advice,
        )
    if (bursts := facts.bursts) and bursts.time_us >= _FUSION_GAIN * bursts.fused_us:
        saving = bursts.time_us - bursts.fused_us
        if (share := saving / facts.span_us) >= _SHARE_OF_RUN:
            yield Finding(
                "small-messages",
                [],
                f"Small calls are costly here: {bursts.calls:,} small all_reduce calls came back "
                f"to back. Fused, they would save about {duration(saving)}, or {share:.0%} of the "
                "run.",
                {
                    "calls": bursts.calls,
                    "bursts": bursts.count,
                    "mean_bytes": bursts.bytes // bursts.calls,
                    "time_us": bursts.time_us,
                    "predicted_saving_us": saving,
                    "share_of_run": share,
                },
                advice,
            )
