"""Regression formulas as Pyro models. Start with `model.py`."""
