# Multi-turn policy gradient on transcripts with tool calls: set data.path. A supervised stage trains
# φ, and RL then rewards whole dialogs for making the logged calls.
data:
  task: chat
model:
  name: google-t5/t5-small
environment:
  name: replay
algorithm:
  name: multi_turn_pg
  samples: 4
  sync_every: 4
  kl_weight: 0
  bleu_weight: 1
train:
  phi_epochs: 4
  epochs: 1
  warmup: 0.05
  batch_tokens: 1536
