"""What `anomaly` and `classifier` share: frozen patch features, and their principal axes."""
