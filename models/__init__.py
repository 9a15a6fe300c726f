"""Pyro models on real multi-site data: one runnable file each, written to be copied."""
