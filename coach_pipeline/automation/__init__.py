"""What runs with nobody watching: change detection, retraining, cleaning, the webhook, sweeps."""
