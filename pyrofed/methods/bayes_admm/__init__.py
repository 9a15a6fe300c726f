"""Bayesian-ADMM on all of a client's rows."""
