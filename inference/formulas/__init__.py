"""Formulas against the same models written by hand, and against Bambi on the pooled rows."""
