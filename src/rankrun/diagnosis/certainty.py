"""Adjusts the certainty of a diagnosis."""

from msgspec.structs import replace

from rankrun.model.diagnoses import Diagnosis


def cap_at_likely(diagnosis: Diagnosis) -> Diagnosis:
    """Downgrade `certain` to `likely`. Lower certainties are unchanged."""
    return replace(diagnosis, certainty="likely") if diagnosis.certainty == "certain" else diagnosis
