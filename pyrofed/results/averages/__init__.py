"""Figures of a posterior that need the clients' rows: averages over them, and their own effects."""
