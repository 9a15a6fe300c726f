"""A Pyro model plus data, as checked and batched log densities of a flat vector."""
