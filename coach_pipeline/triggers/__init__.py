"""What calls for a run with nobody watching: changed data, the clock, and drift on the line."""
