"""What a seed stands for: a job, and the episodes of faults that it goes through."""

import random
from dataclasses import dataclass, field

HOSTS = 3
# Seconds. The timeout ends a wait for `min_size` ranks, or for a job that has gone.
HEARTBEAT_TIMEOUT, TIMEOUT = 1.0, 10.0
# A process that gets no core for this long may be taken for silent.
STALL = 0.35 * HEARTBEAT_TIMEOUT
# Where a process can be made to kill or stop itself, with about as many calls as it makes there,
# counted with `sys.setprofile`. `contact` begins as a member invites the newcomer that asked it.
PLACES = {"step": 450, "shrink": 2000, "admission": 3800, "contact": 3000, "join": 7500}


@dataclass(frozen=True)
class Fault:
    kind: str  # kill, kill host, term, stop, cut or join.
    pick: int  # Chooses the victim among the living, or the host.
    delay: float  # Seconds since the fault before it.
    seconds: float  # How long a stop or a cut lasts.
    place: str | None = None  # If the victim does it to itself: where,
    calls: int = 0  # and after how many calls.

    def __repr__(self):
        lasting = f" for {self.seconds:.2f} s" * (self.kind in ("stop", "cut"))
        return self.kind + lasting + f" {self.calls} calls into {self.place}" * bool(self.place)


@dataclass(frozen=True)
class Scenario:
    seed: int
    is_plain: bool  # A loop around `comm.shrink()`, rather than `DataParallel`.
    hosts: tuple[int, ...]  # Of the founders.
    backend: str
    codec: str | None
    accumulation: int
    min_size: int
    refill_to: int  # Between episodes, new processes bring the living up to this number.
    episodes: tuple[tuple[Fault, ...], ...]
    host_count: int = field(repr=False)

    @classmethod
    def draw(cls, seed, has_hosts):
        rng, is_plain = random.Random(seed), seed % 5 == 4
        host_count = rng.choice([1, 2, HOSTS, HOSTS]) if has_hosts else 1
        size = rng.randint(3 + is_plain, 5)
        hosts = [*range(host_count), *rng.choices(range(host_count), k=size - host_count)]
        rng.shuffle(hosts)
        count = 2 if is_plain else rng.randint(2, 3)
        return cls(
            seed,
            is_plain,
            tuple(hosts),
            backend=rng.choice(["auto"] * 4 + ["tcp"] * 2 + ["gloo"]),
            codec=None if is_plain else rng.choice([None] * 9 + ["int8", "int4", "bf16"]),
            accumulation=1 if is_plain else rng.choice([1, 1, 2]),
            min_size=1 if is_plain else rng.choice([1, 1, 2, 3]),
            refill_to=0 if is_plain else rng.choice([0, 3, 3, 3]),
            episodes=tuple(_draw_episode(rng, is_plain, host_count) for _ in range(count)),
            host_count=host_count,
        )


def _draw_episode(rng, is_plain, host_count):
    """Faults that follow each other within milliseconds. A trap is set before its occasion."""
    kinds = ["kill"] * 3 + ["stop"] * 2 + ["term"] * (not is_plain)
    kinds += ["cut", "cut", "cut", "kill host"] * (host_count > 1)

    def fault(kind=None, longest_delay=0.03):
        seconds = rng.uniform(*rng.choice([(0.02, 0.4), (0.7, 1.3), (1.3, 3)])) * HEARTBEAT_TIMEOUT
        delay = rng.uniform(0, longest_delay)
        return Fault(kind or rng.choice(kinds), rng.randrange(60), delay, seconds)

    def trap(place):
        where = {"place": place, "calls": rng.randrange(PLACES[place])}
        return Fault(**vars(fault(rng.choice(["kill", "stop"]), 0)) | where)

    silence = "cut" if host_count > 1 else "stop"
    episodes = [
        [fault()],
        [fault(silence)],
        [fault("kill"), fault(silence)],
        [fault(), fault()],
        [fault("kill"), fault("kill", 0)],
        [trap("shrink"), fault()],
        [trap("shrink"), fault("kill")],
    ]
    with_joins = [
        [trap("step")],
        [fault("join"), fault(silence, 0.3)],
        [fault(), fault("join")],
        [fault("join"), fault("join"), fault(longest_delay=0.3)],
        [trap("join"), fault("join")],
        [trap("contact"), fault("join")],
        [trap("admission"), fault("join")],
    ]
    return tuple(rng.choice(episodes if is_plain else episodes + with_joins))
