"""Inference studies, each one command: `python -m inference.NAME`."""
