"""Timing, scoring and printing, identical for fitdoctor and for every peer."""

import gc
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from fitdoctor.numerics.runtime.memory import release_freed_memory

type Job = Callable[[], Any]

# The idle threads of the previous job may busy-wait for this long.
_COOLDOWN_SECONDS = 0.15


@dataclass
class Case:
    """One benchmark case.

    Attributes
    ----------
    job : callable
        The work, done by fitdoctor.
    peers : dict
        Each peer's jobs, in order of decreasing tolerance. The first that is accurate enough is timed.
    objective : callable
        An independent score of any job's result. Lower is better.
    relative_tolerance : float
        The fraction by which a peer's objective may exceed fitdoctor's.
    accept_inaccurate_peers : bool
        Whether to time a peer's last job even if it misses that tolerance.
    """

    name: str
    job: Job
    peers: dict[str, Sequence[Job]]
    objective: Callable[[Any], float]
    relative_tolerance: float
    accept_inaccurate_peers: bool = False


@dataclass
class Measurement:
    seconds: float
    megabytes: float
    objective: float
    job: Job = field(repr=False)


def time_job(job: Job) -> tuple[float, Any]:
    """Return the seconds that one call takes, and its result."""
    start_time = time.perf_counter()
    result = job()
    return time.perf_counter() - start_time, result


def measure_speedup(job: Job, peer_job: Job) -> tuple[float, list[Any]]:
    """Return the peer's best time over fitdoctor's, each from calls that total 0.05 s, and both results."""
    results, best_times = [job(), None], []  # The first call may compile.
    for index, timed_job in enumerate((job, peer_job)):
        time.sleep(_COOLDOWN_SECONDS)
        times: list[float] = []
        while sum(times) < 0.05:
            seconds, results[index] = time_job(timed_job)
            times.append(seconds)
        best_times.append(min(times))
    return best_times[1] / best_times[0], results


def _read_status_kilobytes(name: str) -> float:
    return float(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])


def _measure_once(case: Case, job: Job) -> Measurement:
    """Time one call, and on Linux measure the growth of peak resident memory."""
    gc.collect()
    time.sleep(_COOLDOWN_SECONDS)
    can_measure_memory = Path("/proc/self/clear_refs").exists()
    if can_measure_memory:
        # Freed memory that the allocator still holds would be reused without being counted.
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")
    initial_kilobytes = _read_status_kilobytes("VmRSS") if can_measure_memory else 0
    seconds, result = time_job(job)
    megabytes = (_read_status_kilobytes("VmHWM") - initial_kilobytes) / 1024 if can_measure_memory else float("nan")
    return Measurement(seconds, megabytes, case.objective(result), job)


def _measure_repeatedly(measurement: Measurement) -> Measurement:
    """Keep the best time of as many calls as fit into a second, and of at least two for a job under 5 s."""
    time.sleep(_COOLDOWN_SECONDS)
    for _ in range(min(30, max(measurement.seconds < 5, int(1 / measurement.seconds)))):
        measurement.seconds = min(measurement.seconds, time_job(measurement.job)[0])
    return measurement


def _find_fastest_peer(case: Case, objective: float) -> tuple[str, Measurement] | None:
    fastest = None
    for name, jobs in case.peers.items():
        for job in jobs:
            measurement = _measure_once(case, job)
            if fastest and measurement.seconds > 1.5 * fastest[1].seconds + 0.2:
                break
            is_accurate = measurement.objective <= objective + case.relative_tolerance * abs(objective)
            if is_accurate or (case.accept_inaccurate_peers and job is jobs[-1]):
                _measure_repeatedly(measurement)
                if not fastest or measurement.seconds < fastest[1].seconds:
                    fastest = (name, measurement)
                break
    return fastest


def run_cases(title: str, cases: Iterable[Case], name_filter: str = "", include_peers: bool = True) -> None:
    """Print a Markdown table. Its last column is the relative excess of fitdoctor's objective over the peer's."""
    print(f"\n### {title}\n\n| Case | Ours, s | Fastest peer | Peer, s | Ratio | Our MB | Peer's MB | Objective |")
    print("|---|--:|---|--:|--:|--:|--:|--:|", flush=True)
    ratios = []
    warnings.simplefilter("ignore")
    for case in (case for case in cases if name_filter in case.name):
        result = _measure_once(case, case.job)
        # The first call may have compiled, so it counts only if a second would take too long.
        result = _measure_repeatedly(_measure_once(case, case.job)) if result.seconds < 60 else result
        if fastest := _find_fastest_peer(case, result.objective) if include_peers else None:
            peer_name, peer = fastest
            ratios.append(peer.seconds / result.seconds)
            excess = (result.objective - peer.objective) / (abs(peer.objective) or 1)
            cells = [peer_name, f"{peer.seconds:.3g}", f"{ratios[-1]:.1f}"]
            cells += [f"{result.megabytes:.0f}", f"{peer.megabytes:.0f}", f"{excess:+.0e}"]
        else:
            cells = ["none", "", "", f"{result.megabytes:.0f}", "", f"{result.objective:.9g}"]
        print(f"| {case.name} | {result.seconds:.3g} | {' | '.join(cells)} |", flush=True)
    if len(ratios) > 1:
        print(f"\nGeometric mean {geometric_mean(ratios):.1f}x, lowest {min(ratios):.1f}x.", flush=True)
