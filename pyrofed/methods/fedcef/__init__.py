"""FedCEF and its baselines. The paper's steps are in `iteration`, and `settings` adds the parts.

client, server          One round on each side. They hold `state` and exchange `messages`.
compressors, wire       The operator C, and its results as bytes.
error_feedback          What C is applied to. Compressed IVON-ADMM uses it too.
penalties, regularisers The non-smooth term h.
workers                 Clients' losses, on all rows or on minibatches.
recording               The graphs that they replay on all rows.
preconditioner          Ours: a metric from measurements of the `curvature`, taken on a `schedule`.
linear_blocks           Ours: a quicker measurement, for a model with a linear predictor.
step_control            Ours: steps by `line_search` with exact gradients, or else by `annealing`.
flat_spots, separation  Ours: tests of an end that is no mode.
path                    Ours: a series of penalties, scored by cross-validation.
migration               Unfinished fits of format 1.
"""
