"""The protocols that carry a station's signals and results."""
