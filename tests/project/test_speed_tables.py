"""The benchmark's own logic: which rows a pattern picks, and what a floor counts."""

from collections import Counter

import pytest
import torch
from pyro.distributions import OrderedLogistic

from inference.speed import features, floors, newton, workloads
from inference.speed.__main__ import matches
from pyrofed import BayesADMM


@pytest.mark.parametrize(
    ("pattern", "picked"),
    [("loo", True), ("loo/large", True), ("feat*/large", True), ("lo", False), ("small", False)],
)
def test_a_pattern_is_whole_parts_of_a_name(pattern, picked):
    assert matches("features/loo/large", pattern) == picked


def test_the_floor_counts_each_row_at_each_draw():
    torch.manual_seed(0)
    workload, counts, seen = workloads.regression("poisson", 3, 20, 2), Counter(), []
    with floors.counting(counts):
        workload.fit(method=BayesADMM(correct=False), callback=lambda _: seen.append(counts[True]))
    assert seen[-1] - seen[-2] == 3 * 20 * 32  # the last round only evaluates, at 32 draws


@pytest.mark.parametrize("family", newton.DERIVATIVES)
def test_the_laplace_reference_is_where_the_gradient_vanishes(family):
    torch.manual_seed(0)
    x, y = workloads.regression_rows(family, 100, 3).values()
    mode, sd = newton.laplace(family, x, y)

    def loss(theta):
        score, cutpoints = x @ theta[:3], theta[3:]
        fn = (
            OrderedLogistic(score, cutpoints)
            if len(cutpoints)
            else workloads.FAMILIES[family](score)
        )
        return theta.square().sum() / 2 - fn.log_prob(y).sum()

    # The last step is under 0.01 sd, and leaves its square. The sds are from before it.
    assert (torch.autograd.functional.jacobian(loss, mode) * sd).abs().max() < 1e-4
    curvature = torch.autograd.functional.hessian(loss, mode)
    torch.testing.assert_close(sd, curvature.inverse().diag().sqrt(), rtol=2e-3, atol=0)


@pytest.mark.parametrize("name", ["fedavg", "fedcef", "influence"])
def test_a_small_job_runs_beside_its_floor(name):
    job = features.JOBS[f"{name}/small"]()
    assert job.peer_seconds(job.run()) > 0
