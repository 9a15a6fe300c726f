"""Bayesian-ADMM. The paper's steps are in `bayes_admm`, and `settings` joins them to the parts.

rounds            What the server sends, and how clients answer it.
first_round       Where a fit begins.
schedule          Which penalty ρ each round has. The paper's is fixed.
natural_gradient  The default schedule: ρ = 1, and then natural-gradient steps with a line search.
pooled_step       The server's step when clients only evaluate.
stopping          When the default schedule has converged or failed.
early_stop        When it can stop sooner: before the correction, or for a wide model.
soft_edges        For a density that drops straight to zero.
multi_start       For a model that may have several modes. Its parts are in `modes/`.
plateau           For a posterior that a flat prior leaves improper. It follows the mean's `drift`.

The search for a start, in `methods/start_search.py`, serves every method. `methods/correction/`
reweights the result.
"""
