# λa to λe of mixed policy gradient on bAbI task 6, from one supervised model.
base: babi-mixed-pg
settings:
  train: { epochs: 4, validate_every: 1 }
  cluster: { mode: local, lm_threads: 1, rl_threads: 1, worker_threads: 1 }
space:
  algorithm.lambda_a: { log_uniform: [0.02, 1] }
  algorithm.lambda_b: { log_uniform: [0.02, 1] }
  algorithm.lambda_c: { log_uniform: [0.02, 1] }
  algorithm.lambda_d: { log_uniform: [0.02, 1] }
  algorithm.lambda_e: { uniform: [0.1, 0.9] }
baselines:
  supervised: { algorithm.name: supervised }
search:
  method: optuna
  samples: 16
  metric: api_f1
  reduction: 4
