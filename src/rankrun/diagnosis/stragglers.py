"""Detects stragglers: ranks that consistently spend less time waiting in collectives than their peers.

Each worker measures its own wait time, so clocks of different hosts are never compared.
"""

from collections import Counter
from collections.abc import Sequence
from math import sqrt
from statistics import fmean, median_high

from rankrun.diagnosis.hang.stack_kinds import can_wait_at
from rankrun.model.diagnoses import Diagnosis, Message, MessageArgument
from rankrun.model.exceptions import Frame
from rankrun.model.observations import Hotspot, WaitProfile, WorkerObservation
from rankrun.model.snapshots import Snapshot

STRAGGLER_CASE = "slow-rank"

_MIN_PROGRESS_COUNT = 3
"""Per time window. With less progress than this, the job is not running training steps."""
_MIN_SAMPLE_COUNT = 60
_MIN_WAIT_FRACTION_GAP = 0.12
"""A rank that is 30% slower makes its peers wait for 23% of the time."""
_MIN_Z_SCORE = 4.0
_MAX_HOTSPOT_COUNT = 5


def build_wait_profile(snapshot: Snapshot) -> WaitProfile | None:
    """Split the worker's stack samples into wait time per window and hotspots."""
    profile = snapshot.profile
    if not profile or not profile.samples or profile.min_progress_count < _MIN_PROGRESS_COUNT:
        return None
    window_count, uses_nccl = len(profile.samples[0].counts), "nccl" in snapshot.backends
    wait_counts, sample_count = [0] * window_count, profile.samples_per_window * window_count
    work_counts: Counter[tuple[Frame, bool]] = Counter()
    for sample in profile.samples:
        if sample.has_pending_collective and not sample.in_data_loader and can_wait_at(sample.stack[-1], uses_nccl):
            wait_counts = [sum(pair) for pair in zip(wait_counts, sample.counts, strict=True)]
        else:
            work_counts[sample.stack[0], sample.in_data_loader] += sum(sample.counts)
    hotspots = tuple(Hotspot(*key, count / sample_count) for key, count in work_counts.most_common(_MAX_HOTSPOT_COUNT))
    return WaitProfile(tuple(count / profile.samples_per_window for count in wait_counts), sample_count, hotspots)


def diagnose_stragglers(observations: Sequence[WorkerObservation]) -> Diagnosis | None:
    profiles = {
        observation.rank: observation.wait_profile
        for observation in observations
        if observation.wait_profile and observation.wait_profile.sample_count >= _MIN_SAMPLE_COUNT
    }
    if len(profiles) < 2:
        return None
    windows = zip(*(profile.wait_fractions for profile in profiles.values()), strict=True)
    medians = [median_high(fractions) for fractions in windows]
    stragglers = {rank: profile for rank, profile in profiles.items() if _is_straggler(profile, medians)}
    if not stragglers:
        return None
    slowest = min(stragglers.values(), key=lambda profile: fmean(profile.wait_fractions))
    peers = [profile for rank, profile in profiles.items() if rank not in stragglers]
    location, details = _find_excess_hotspot(slowest, peers)
    gap = fmean(medians) - fmean(slowest.wait_fractions)
    arguments: dict[str, MessageArgument] = {
        "percent": _round_percent(100 * gap / max(0.01, 1 - fmean(medians))),
        "waiting": _round_percent(100 * gap),
    }
    ranks = tuple(sorted(stragglers))
    return Diagnosis("rank-stalled", STRAGGLER_CASE, "likely", ranks, location, arguments=arguments, details=details)


def _is_straggler(profile: WaitProfile, medians: Sequence[float]) -> bool:
    """Return whether `profile` waits less than the median in every window, and significantly less overall."""
    own, typical = fmean(profile.wait_fractions), fmean(medians)
    standard_error = sqrt((own * (1 - own) + typical * (1 - typical)) / profile.sample_count)
    gaps = [median - fraction for fraction, median in zip(profile.wait_fractions, medians, strict=True)]
    is_consistent = min(gaps) >= _MIN_WAIT_FRACTION_GAP / 2
    return is_consistent and typical - own >= max(_MIN_WAIT_FRACTION_GAP, _MIN_Z_SCORE * standard_error)


def _find_excess_hotspot(
    slowest: WaitProfile, peers: Sequence[WaitProfile]
) -> tuple[Frame | None, tuple[Message, ...]]:
    """Return the frame at which `slowest` most exceeds the mean of `peers`, and a detail that compares the two."""
    if not slowest.hotspots:
        return None, ()
    peer_totals: Counter[Frame] = Counter()
    for profile in peers:
        for hotspot in profile.hotspots:
            peer_totals[hotspot.frame] += round(100 * hotspot.time_fraction)
    top = max(
        slowest.hotspots, key=lambda hotspot: 100 * hotspot.time_fraction - peer_totals[hotspot.frame] / len(peers)
    )
    percents = {"own": round(100 * top.time_fraction), "others": round(peer_totals[top.frame] / len(peers))}
    return top.frame, (Message("slow_at_loading" if top.in_data_loader else "slow_at_line", {**percents}),)


def _round_percent(percent: float) -> int:
    """Round to a multiple of 5: sampling is accurate to only a few percentage points."""
    return 5 * round(percent / 5)
