"""Markov chain Monte Carlo: one file for each sampler, and what they share."""
