"""The operator's page, and what it asks the server."""
