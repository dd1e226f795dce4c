# Each run waits for its steps in a process of its own. Allow about two for each GPU.
concurrency:
  runs:
    max_concurrent_runs: 8
    tag_concurrency_limits:
      - {key: coach/training, limit: 1, value: {applyLimitPerUniqueValue: true}}
run_queue:  # A run's process takes seconds to start.
  dequeue_use_threads: true
  dequeue_num_workers: 4

storage:
  custom:
    module: coach_pipeline.defs.fleet.storage
    class: PooledStorage
    config:
      postgres_url: {env: COACH_POSTGRES_URL}

# Steps report through events. Copying their output too would start four processes for each.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager
