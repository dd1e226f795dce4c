"""What classification and anomaly detection share: one score and one verdict an image."""
