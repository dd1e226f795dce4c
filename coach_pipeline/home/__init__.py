"""COACH_HOME: its layout and settings, the registry and its gate, and its upkeep."""
