"""pyrofed's default fit, timed beside Pyro and NumPyro on the pooled data."""
