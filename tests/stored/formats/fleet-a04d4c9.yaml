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

# Each run waits for its steps in a process of its own. Allow about two for each GPU.
concurrency:
  runs:
    max_concurrent_runs: 8
    tag_concurrency_limits:
      - {key: dagster/partition, limit: 1, value: {applyLimitPerUniqueValue: true}}
run_queue:  # A run's process takes seconds to start.
  dequeue_use_threads: true
  dequeue_num_workers: 4

storage:
  custom:
    module: coach_pipeline.deployment.fleet.storage
    class: PooledStorage
    config:
      postgres_url: {env: COACH_POSTGRES_URL}

# Steps report through events. Copying their output too would start four processes for each.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager

retention:
  sensor:
    purge_after_days: {skipped: 2}
