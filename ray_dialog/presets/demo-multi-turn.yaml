# Multi-turn policy gradient with a small LSTM on synthetic booking dialogs. Needs no download.
data:
  task: demo
  max_dialogs: 200
model:
  embedding: 64
  units: 128
environment:
  name: replay
algorithm:
  name: multi_turn_pg
  samples: 3
  episode_weight: 5
  sync_every: 4
  kl_weight: 0
train:
  phi_epochs: 2
  epochs: 3
  lr: 0.006
  batch_tokens: 1536
