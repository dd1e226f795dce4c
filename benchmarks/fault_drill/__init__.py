"""Faults at random moments, against a real daemon, podman and server: see docs/performance.md."""
