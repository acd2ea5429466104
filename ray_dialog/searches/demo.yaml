# Both algorithms against supervised training, on synthetic dialogs. Needs no download.
base: demo
settings:
  algorithm.start: phi
  train.phi_epochs: 1
  train.epochs: 1
  cluster: { mode: local, lm_threads: 1, rl_threads: 1, worker_threads: 1 }
space:
  algorithm.name: [krlm, mixed_pg]
  algorithm.mu: { grid: [1, 5], when: { algorithm.name: krlm } }
  algorithm.kappa: { grid: [0.2, 1.0], when: { algorithm.name: krlm } }
  algorithm.lambda_e: { grid: [0.1, 0.5], when: { algorithm.name: mixed_pg } }
baselines:
  supervised: { algorithm.name: supervised }
search:
  seeds: [0, 1]
