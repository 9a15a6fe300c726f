"""Federated Bayesian neural networks: the experiments of the Bayesian-ADMM paper."""
