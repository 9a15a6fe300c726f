"""How well a model suits the data: predictive checks, scores and comparisons."""
