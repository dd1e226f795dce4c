"""Promoted models, and the gate that they pass."""
