"""Lists, hashes and caches a dataset's files."""
