# KRLM's Table 5: the five token rewards, from the backbone. Three of them score with φ.
base: multiwoz-krlm
settings:
  algorithm.start: backbone
  train.epochs: 4
  train.lr: 0.001
space:
  algorithm.reward: [zero, error, static, bertscore, prob]
baselines:
  supervised: { algorithm.name: supervised }
