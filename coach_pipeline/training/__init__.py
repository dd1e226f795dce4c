"""Runs the trainer, in podman or as a subprocess, and streams its events."""
