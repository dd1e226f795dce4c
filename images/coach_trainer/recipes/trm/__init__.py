"""The Tiny Recursive Model (arXiv 2510.04871)."""
