"""Detectors: one module each, behind the `Detector` protocol of `base`. To add one, list it in DETECTOR_TYPES."""

from rankrun.monitor.detectors.base import Detector
from rankrun.monitor.detectors.hang import HangDetector
from rankrun.monitor.detectors.mismatch import MismatchDetector
from rankrun.monitor.detectors.straggler import StragglerDetector

DETECTOR_TYPES: tuple[type[Detector], ...] = (HangDetector, MismatchDetector, StragglerDetector)
"""Polled in this order."""
