"""The benchmark's own logic: which rows a pattern picks, and what a floor counts."""

from collections import Counter

import pytest
import torch

from inference.speed import features, floors, targets, workloads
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


def test_the_laplace_reference_is_where_the_gradient_vanishes():
    torch.manual_seed(0)
    workload = workloads.regression("logistic", 2, 50, 3)
    mode, sd = targets.laplace(workload)

    def loss(theta):
        return theta.square().sum() / 2 - workload.plain(theta[None], workload.pooled).sum()

    assert torch.autograd.functional.jacobian(loss, mode).abs().max() < 1e-9
    curvature = torch.autograd.functional.hessian(loss, mode)
    torch.testing.assert_close(sd, curvature.inverse().diag().sqrt())


@pytest.mark.parametrize("name", ["fedavg", "fedcef", "influence"])
def test_a_small_job_runs_beside_its_floor(name):
    job = features.JOBS[f"{name}/small"]()
    assert job.peer_seconds(job.run()) > 0
