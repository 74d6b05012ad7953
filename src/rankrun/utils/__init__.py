"""Helpers with no dependency on the rest of rankrun."""
