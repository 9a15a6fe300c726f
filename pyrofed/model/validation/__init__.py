"""A client's side of the set-up: checks of the model and data, and its report."""
