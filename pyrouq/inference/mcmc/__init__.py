"""Markov chain Monte Carlo: one file for each sampler, and what they share in `sampler`.

NUTS and HMC drive each chain on its own, through `parallel`. MCLMC, SGHMC and Metropolis are each
a `State` and a pure `step`, which `inference.chains` compiles and runs for all chains together.
"""
