"""The stages, written once for every task and recipe."""
