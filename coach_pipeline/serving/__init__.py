"""The server on the production line. It needs neither Dagster nor torch."""
