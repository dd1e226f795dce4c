"""A plant's shifts, and the report of any period."""
