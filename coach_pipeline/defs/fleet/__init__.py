"""Several machines on one home: PostgreSQL holds Dagster's history, and Celery runs its steps."""
