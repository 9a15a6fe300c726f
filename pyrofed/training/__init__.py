"""Training on minibatches: their gradients, the optimisers, threads and GPUs."""
