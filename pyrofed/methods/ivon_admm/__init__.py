"""IVON-ADMM: Bayesian-ADMM on minibatches. The paper's steps are in `ivon_admm`.

penalty              What a penalty supplies. `kl_penalty` is the paper's, and `mean_penalty` ours.
defaults             Step sizes and the temperature, from the sizes of the model and the data.
default_prior        The weight decay that a network keeps when its likelihood is tempered.
curvature_estimates  How a client estimates its loss's curvature while it trains.
draw_width           A limit on how far a tempered network's draws spread.
compressed           Its rounds in few bytes.
diagonal             The prior's derivatives, under a diagonal Gaussian.
"""
