"""What text-prompted detectors share: targets, matching, losses, features and export."""
