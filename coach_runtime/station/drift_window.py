"""How many of the latest parts the server compares with a model's profile."""

PARTS = 50
