# KRLM's Table 3, from the backbone, with a control that weights keywords without RL.
base: multiwoz-krlm
settings:
  algorithm.start: backbone
  train.epochs: 4
  train.lr: 0.001
space:
  regime:
    grid:
      LM only: { algorithm.name: supervised }
      keyword-weighted LM: { algorithm.name: supervised, algorithm.keyword_weight: 5 }
      RL only: { algorithm.rl_only: true }
      LM and RL: { algorithm.name: krlm }
