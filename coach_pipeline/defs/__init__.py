"""Dagster definitions. They are thin: the work is in the library."""
