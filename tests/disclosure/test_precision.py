"""Rounded losses keep what inference needs, and no more."""

import math

import pytest
import torch

from pyrofed.disclosure.precision import coarsened


def normals(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("clients", [1, 3, 20, 1000])
def test_the_total_is_right_to_a_hundredth_of_a_nat(clients):
    losses = 700 + 30 * normals(clients, 2000)
    errors = (coarsened(losses, clients) - losses).sum(0)
    # Uniform errors in steps of 0.01 / √clients have an sd of 0.01 / √12 in all, and no bias.
    assert errors.std() < 0.003
    assert errors.mean().abs() < 4 * 0.003 / math.sqrt(2000)


def test_a_client_rounds_alone_as_it_does_among_others():
    losses = 1e3 * normals(3, 50)
    alone = torch.cat([coarsened(own[None], 3) for own in losses])
    assert alone.equal(coarsened(losses, 3))


@pytest.mark.parametrize("sds_apart", [10, 300, 1e4])
def test_clients_that_disagree_leave_the_weights_even(sds_apart):
    theta = normals(4000) / math.sqrt(2)
    losses = (theta - torch.tensor([[sds_apart], [-sds_apart]])) ** 2 / 2
    # Noise of this size costs less than a thousandth of the effective draws.
    assert (coarsened(losses, 2) - losses).sum(0).std() < 0.03


def test_two_modes_keep_their_shares_though_each_client_prefers_one():
    in_second = torch.arange(4000) % 3 == 0
    losses = 2 * normals(2, 4000) + 400.0 * torch.stack([in_second, ~in_second])
    shares = [(-x.sum(0)).softmax(0)[in_second].sum() for x in (losses, coarsened(losses, 2))]
    assert abs(shares[0] - shares[1]) < 0.002  # each weight errs by under 1%, independently


def test_a_plateau_is_still_told_from_a_wall():
    losses = torch.tensor([[50.0, 50.4, 52.0, 160.0, *[1e9] * 20]], dtype=torch.float64)
    rises = coarsened(losses, 3, around_first=True)[0] - 50
    assert torch.allclose(rises[:4], losses[0, :4] - 50, atol=0.01)
    assert (rises[4:] > 5e8).all()


def test_overflows_stay_and_spoil_no_other_loss():
    losses = torch.tensor([[math.inf, math.nan, 3.0, math.inf, math.inf]])
    assert repr(coarsened(losses, 3)) == repr(losses)


def test_naming_many_clients_buys_no_digits():
    losses = normals(1, 100)
    assert (coarsened(losses, 10**30) * 2**12).frac().eq(0).all()
