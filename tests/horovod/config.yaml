controller: mpi

params:
  fusion_threshold_mb: 32
  cycle_time_ms: 3.5
  cache_capacity: 0
  hierarchical_allreduce: true
  hierarchical_allgather: false
  torus_allreduce: true

autotune:
  enabled: true
  log_file: a.csv
  warmup_samples: 1
  steps_per_sample: 5
  bayes_opt_max_samples: 9
  gaussian_process_noise: 0.2

timeline:
  filename: t.json
  mark_cycles: true

stall_check:
  enabled: false
  warning_time_seconds: 120
  shutdown_time_seconds: 240

library_options:
  mpi_threads_disable: true
  num_nccl_streams: 2
  thread_affinity: "1,3"
  gloo_timeout_seconds: 60

logging:
  level: TRACE
  hide_timestamp: true
