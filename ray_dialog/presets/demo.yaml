# KRLM with a small LSTM on synthetic booking dialogs. Needs no download.
data:
  task: demo
model:
  embedding: 64
  units: 128
algorithm:
  name: krlm
train:
  phi_epochs: 2
  epochs: 3
  lr: 0.006
  batch_tokens: 1536
