"""The study of multimodal problems has a right reference, and notices a missed mode."""

import numpy as np
import torch
from scipy.stats import cauchy

from inference.modes import problems, reference
from inference.modes.__main__ import LIMIT, judge
from pyrofed.model.runs.scope import isolated

#: A Cauchy location whose two best modes are 0.9 nats apart.
TWO_MODES = 78


def test_draws_from_a_grid_pass_and_those_from_its_best_mode_alone_fail():
    with isolated():
        problem = problems.make(TWO_MODES)
        pooled = reference.Pooled(problem)
        answer = reference.answer(pooled)
        grid = np.linspace(-30, 30, 6001)
        density = cauchy.logpdf(problem.y.numpy()[:, None], grid, 0.5).sum(0) - grid**2 / 800
        weights = torch.tensor(density).softmax(0)
        draws = torch.tensor(grid)[weights.multinomial(4000, replacement=True), None]
        near_best = draws[(draws[:, 0] - grid[density.argmax()]).abs() < 3]
        assert answer.error_of(pooled.statistics(draws)) < LIMIT
        assert answer.error_of(pooled.statistics(near_best)) > LIMIT


def test_a_cycle_is_fitted_right():
    result = judge(3)
    assert (result.family, result.verdict) == ("cycle", "right")
