# Multi-turn policy gradient against KRLM, mixed PG and supervised training, all from one φ.
# On a CPU, an epoch of episodes takes about as long as 17 supervised ones. `compare` prints each
# row's seconds; check them before you credit a difference to the algorithm.
base: multiwoz-multi-turn-lstm
settings:
  train.select_phi: false  # each row is the model that its algorithm trained
  algorithm.start: phi
  cluster: { mode: local, lm_threads: 1, rl_threads: 1, worker_threads: 1 }
space:
  variant:
    grid:
      multi-turn: { algorithm.name: multi_turn_pg }
      KRLM:
        algorithm: { name: krlm, samples: 3, kl_weight: 0.05, kappa: 0.1 }
        train.epochs: 6
      mixed PG:
        algorithm.name: mixed_pg
        algorithm.samples: 3
        train.epochs: 3
baselines:
  supervised: { algorithm.name: supervised, train.epochs: 18 }
search:
  seeds: [0, 1, 2]
