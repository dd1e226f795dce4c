"""COACH_HOME: its settings, its datasets and their runs."""
