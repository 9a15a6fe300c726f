"""IVON-ADMM: Bayesian-ADMM on minibatches."""
