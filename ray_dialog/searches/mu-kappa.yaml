# KRLM's keyword factor μ against its round length κ, from one supervised model.
base: multiwoz-krlm
space:
  algorithm.mu: [1, 2, 5, 10]
  algorithm.kappa: [0.2, 0.5, 1.0]
baselines:
  supervised: { algorithm.name: supervised, algorithm.start: phi }
