"""The two small experiments of Möllenhoff et al., Federated ADMM from Bayesian Duality (2026)."""
