"""The fleet, and `coach doctor`."""
