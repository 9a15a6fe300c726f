"""Simulating outcomes, and scoring them one observation at a time."""
