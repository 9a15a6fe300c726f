"""Losses and gradients of minibatches of rows."""
