"""Rules as a user writes them, the files that they name, and their check against a dataset."""
