"""Gaussian families in natural parameters. Nothing here knows of Pyro or of clients."""
