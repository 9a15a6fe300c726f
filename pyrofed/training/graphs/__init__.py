"""A minibatch's gradient as a recorded graph, and its replay on a GPU."""
