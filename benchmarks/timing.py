"""Interleaved timing, so that a noisy machine slows every contender alike."""

import statistics
import time


def race(contenders, rounds=7, seconds=0.1):
    """The median milliseconds of each callable. A turn lasts about `seconds`, or one call."""

    def turn(run, calls):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    calls = {}
    for label, run in contenders.items():
        turn(run, 2)
        calls[label] = max(1, int(seconds / turn(run, 1)))
    times = {label: [] for label in contenders}
    for _ in range(rounds):
        for label, run in contenders.items():
            time.sleep(0.02)  # Lets the previous contender's threads stop spinning.
            times[label].append(turn(run, calls[label]) * 1e3)
    return {label: statistics.median(each) for label, each in times.items()}
