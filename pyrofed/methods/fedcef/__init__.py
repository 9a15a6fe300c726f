"""FedCEF and its baselines: sparse point estimates from compressed messages."""
