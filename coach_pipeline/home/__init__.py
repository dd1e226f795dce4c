"""COACH_HOME: its layout and settings."""
