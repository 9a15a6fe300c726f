"""Outcomes for new data, simulated or as a distribution."""
