"""The subproblems of a client or the server. Nothing here knows of Pyro or of transport."""
