"""What coach is measured against, as a competent user would write it."""
