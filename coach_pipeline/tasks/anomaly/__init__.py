"""Anomaly detection: learning from good parts alone."""
