"""Ours: FedCEF at a falling series of penalties, on all rows and without each fold of them.

folds       Which rows a fit leaves out.
jobs        One request that carries a round of each of many fits, and how clients answer it.
descent     The server's side: where the path starts, its warm-started fits, and where it ends.
noise       A noise scale, which is held still along the path.
"""
