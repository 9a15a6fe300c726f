"""Ours: IVON-ADMM's rounds in few bytes, with FedCEF's compressors and error feedback.

factors     Precisions and magnitudes, by their rows and columns.
channel     The changes in a vector, as one side sends them and the other reads them.
messages    The requests, and how clients answer them.
link        The server's side.
"""
