"""Why does my all-to-all time vary so much?

    MIXCOMM_TRACE=traces mixcomm run -np 2 examples/uneven_all_to_all.py
    mixcomm doctor traces

The script times each call as most people would. Ranks have uneven work before it, as they do when
experts get uneven shares of the tokens, so most of what it measures is waiting for another rank.
"""

import argparse
import time

import numpy as np

import mixcomm


def main() -> None:
    parser = argparse.ArgumentParser(description="Time all-to-all naively, after uneven work.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    with mixcomm.init() as comm:
        tokens = np.ones((comm.size, 32_768), np.float32)
        received = np.empty_like(tokens)
        random = np.random.default_rng(comm.rank)
        times = []
        for _ in range(steps):
            time.sleep(random.uniform(0, 0.03))  # Stands for the work, which a GPU would do.
            start = time.perf_counter()
            comm.all_to_all(received, tokens)
            times.append((time.perf_counter() - start) * 1e3)
        if comm.rank == 0:
            least, middle, most = np.percentile(times, [0, 50, 100])
            print(f"all_to_all took {least:.2f} to {most:.2f} ms, with a median of {middle:.2f} ms")


if __name__ == "__main__":
    main()
