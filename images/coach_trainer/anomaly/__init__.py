"""Anomaly detection: all of `anomaly`, and what finds unknown defects for `classifier`."""
