"""Random faults against a real daemon, podman, server and station: see docs/performance.md."""
