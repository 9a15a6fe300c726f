"""The importance correction of a fitted Gaussian."""
