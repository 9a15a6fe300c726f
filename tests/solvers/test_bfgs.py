"""BFGS reaches known minima from poor starts, on many problems at once."""

import torch

from pyrofed.solvers.bfgs import TOLERANCE, descend


def with_slopes(loss):
    def objective(points):
        values = loss(points := points.clone().requires_grad_())
        return values.detach(), torch.autograd.grad(values.sum(), points)[0]

    return objective


def test_it_descends_the_wall_of_an_exponential_on_raw_scales():
    def loss(points):
        """Of 100 Normal rows with mean 5,000 and sd 200, in their mean and the log of their sd."""
        mean, log_sd = points.unbind(-1)
        return 100 * log_sd + 50 * ((mean - 5000) ** 2 + 200**2) * (-2 * log_sd).exp()

    starts = torch.tensor([[0.0, 0.0], [-300.0, -3.0], [9000.0, 15.0]]).double()
    ends = descend(with_slopes(loss), starts, torch.tensor([100.0, 1.0]).expand(3, 2).double(), 80)
    least = loss(torch.tensor([5000.0, 5.298317]).double())
    # It stops on its own estimate of the gain that remains, which can be a few times too low.
    assert (ends.value - least < 10 * TOLERANCE).all()


def test_a_start_without_a_finite_value_stays_and_spoils_no_other():
    starts = torch.tensor([[-1.0], [30.0]]).double()
    objective = with_slopes(lambda x: (100 * (x - 2 * x.log()))[..., 0])
    ends = descend(objective, starts, torch.ones_like(starts), 40)
    assert ends.value[0].isposinf() and ends.point[0] == -1
    assert abs(ends.point[1] - 2) < 0.03  # where the value is 2 × TOLERANCE above its least
