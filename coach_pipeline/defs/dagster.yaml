# Dagster's settings for a coach home. `dagster dev` finds them through the link in a clone.
telemetry:
  enabled: false
nux:  # A sign-up form that would cover the UI at first sight.
  enabled: false

# A run whose process died starts again. Each asset decides for itself which failures to retry.
run_retries:
  enabled: true
  max_retries: 3
  retry_on_asset_or_op_failure: false
run_monitoring:
  enabled: true
  poll_interval_seconds: 30

# Runs take turns on a device, and each waits in a process of its own. With more GPUs, raise the 3.
concurrency:
  runs:
    tag_concurrency_limits:
      - {key: coach/training, limit: 3}
      - {key: dagster/backfill, limit: 3}
      - {key: coach/training, limit: 1, value: {applyLimitPerUniqueValue: true}}

retention:
  sensor:
    purge_after_days: {skipped: 2, failure: 30, success: 90}
