"""FedCEF and its baselines: sparse point estimates from compressed messages.

The paper's method is in `iteration`, and the user's settings are in `fedcef`. `client` and `server`
run a round of it. What we add is the `preconditioner` with its `curvature` measurements and their
`schedule`, the two step controls `line_search` and `annealing` (which undoes rounds by `backoff`),
and the checks `flat_spots` and `separation` of an end that is no mode.
"""
