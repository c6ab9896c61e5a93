"""What a seed stands for, and what the ranks must then report."""

import random
from dataclasses import dataclass

# Each fault, with the error that it must give and the seconds that this may take.
TIMEOUT = 3.0
FAULTS = {
    "kill": ("PeerLostError", 2),
    "mismatch": ("MismatchError", 5),
    "abort": ("CommError", 2),
    "ctrl-c": (None, 2),
    "reset": ("PeerLostError", TIMEOUT),
    "stop": ("CommTimeoutError", None),
    "skip": ("CommTimeoutError", None),
    "cut": ("CommTimeoutError", None),
}
DIFFERENCES = ("dtype", "count", "reduction", "op", "backend")


@dataclass(frozen=True)
class Scenario:
    seed: int
    fault: str
    victim: int
    ranks_per_host: tuple[int, ...]
    backends: tuple[str, ...]
    delay: float  # Seconds until a fault that comes from outside.
    step: int  # The call at which the program itself goes wrong.
    difference: str

    @classmethod
    def draw(cls, seed, has_hosts):
        rng = random.Random(seed)
        fault = list(FAULTS)[seed % len(FAULTS)]
        layouts = [(3,), (4,), (5,), (1, 2), (2, 2), (1, 1, 2)]
        layouts = {"cut": layouts[3:], "reset": layouts[:3]}.get(fault, layouts)
        if not has_hosts:
            fault, layouts = "stop" if fault == "cut" else fault, [(3,), (4,), (5,)]
        layout = rng.choice(layouts)
        libraries = [(), (), ("gloo",), ("gloo",)] + [("gloo", "mpi")] * (layout == (3,))
        # With no library and one host, every TCP socket is a stream.
        backends = ("native", "tcp", *(() if fault == "reset" else rng.choice(libraries)))
        victim = rng.randrange(sum(layout))
        moment = rng.uniform(0, 0.3), rng.randrange(60)
        return cls(seed, fault, victim, layout, backends, *moment, rng.choice(DIFFERENCES))

    @property
    def size(self):
        return sum(self.ranks_per_host)

    @property
    def hosts(self):
        return [host for host, count in enumerate(self.ranks_per_host) for _ in range(count)]

    @property
    def witnesses(self):
        """The ranks that must report an error."""
        is_gone = self.fault in ("kill", "stop", "skip")
        return [rank for rank in range(self.size) if rank != self.victim or not is_gone]

    @property
    def settings(self):
        times_out = FAULTS[self.fault][0] == "CommTimeoutError"
        return {
            "backends": self.backends,
            "timeout": TIMEOUT if times_out else 60,
            "check": self.fault == "mismatch" and len(self.backends) > 2,
            "tcp_streams": 1 if self.fault == "reset" else None,
        }

    def is_right(self, rank, error, blamed):
        """Whether `rank` may end with this kind of error, blaming these ranks."""
        if error == "KeyboardInterrupt":
            return (self.fault, rank) == ("ctrl-c", self.victim)
        cut_off = [host == self.hosts[self.victim] for host in self.hosts]
        if (self.fault, error) == ("cut", "PeerLostError"):  # A stream could not be opened.
            return sorted(cut_off[other] for other in blamed) == [False, True]
        if not blamed or FAULTS[self.fault][0] not in (error, None):
            return False
        if self.fault == "cut":  # Each side of the cut blames the other.
            return all(cut_off[other] != cut_off[rank] for other in blamed)
        if self.fault == "reset":  # Neither end of a stream can tell which is at fault.
            return self.victim in blamed and len(blamed) == 2
        return blamed == [self.victim]
