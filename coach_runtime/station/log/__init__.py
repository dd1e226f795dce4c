"""The log of parts: its format, how it is written and kept under its cap, and how it is read."""
