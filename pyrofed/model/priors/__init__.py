"""The server's side of the set-up, and its view of a model."""
