"""Masks cancel in the total over all the members of one request, and in nothing else."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy import stats

import pyrofed
from pyrofed.federation.totals import Total
from pyrofed.study.protocol.fixed_point import DOUBLE, EXACT, MOST_EXACT, carried
from pyrofed.study.protocol.masks import MaskedRequest, Masks, add_masked
from pyrofed.study.protocol.pair_keys import PrivateKey

KEYS = [PrivateKey(f"{number:02x}" * 32) for number in range(1, 5)]


def masks(site, sites, payload=b"request"):
    members = dict.fromkeys(range(1, sites + 1))
    request = MaskedRequest(1, tuple(key.public for key in KEYS), members, {}, (), None)
    return Masks(KEYS[site - 1], site, "terms", request, payload)


def covered(trees):
    return [masks(k, len(trees)).cover(Total(tree, k), "") for k, tree in enumerate(trees, 1)]


def digits(reply):
    return np.frombuffer(reply.digits, "<u4")


def exact_sums(values):
    return np.array([float(sum(map(Fraction, column))) for column in values.T.tolist()])


def test_a_small_tensor_is_added_exactly_whatever_its_magnitudes():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4, 1000)) * 10.0 ** rng.integers(-320, 307, size=1000)
    values[:, 0] = 1e300, 1e-300, -1e300, 0
    values[:, 1] = 5e-324, 0, -0.0, 0
    values[:, 2] = np.finfo(float).max, 0, 0, 0
    total = add_masked(covered(list(torch.tensor(values))))
    # The integers add exactly, and their three digits are rounded twice on the way to a float.
    np.testing.assert_allclose(total.value.numpy(), exact_sums(values), rtol=2.3e-16, atol=0)
    assert total.length == 1 + 2 + 3 + 4


@pytest.mark.parametrize(
    ("dtype", "powers"), [(torch.float64, (-20, 36)), (torch.float32, (-7, 20))]
)
def test_a_large_tensor_keeps_its_precision_over_a_wide_range(dtype, powers):
    rng = np.random.default_rng(0)
    scales = rng.choice([-1, 1], 20_000) * 10.0 ** rng.integers(*powers, size=20_000)
    values = torch.tensor(rng.uniform(1, 2, size=(3, 20_000)) * scales).to(dtype)
    total = add_masked(covered(list(values))).value
    assert total.dtype == dtype
    expected = exact_sums(values.double().numpy())
    np.testing.assert_allclose(total.double().numpy(), expected, rtol=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("size", [7, MOST_EXACT + 1])
def test_infinities_and_nan_add_as_floats_do(size):
    inf, nan = math.inf, math.nan
    values = torch.ones(3, size, dtype=torch.float64)
    values[0, :6] = torch.tensor([inf, -inf, inf, nan, inf, nan])
    values[1, :6] = torch.tensor([1, 1, -inf, 1, inf, -inf])
    total = add_masked(covered(list(values))).value
    torch.testing.assert_close(total, values.sum(0), rtol=0, atol=0, equal_nan=True)


def test_a_value_beyond_its_width_is_an_overflow_and_never_wraps_round():
    values = torch.tensor([1.6e38, -1.6e38, 1e300, 2e37] * MOST_EXACT, dtype=torch.float64)
    total = add_masked(covered([values] * 3)).value
    assert total[:4].tolist() == [math.inf, -math.inf, math.inf, 3 * 2e37]


def test_overflows_at_the_other_sites_do_not_leave_one_sites_value_in_the_total():
    values = torch.full((3, 2000), math.inf, dtype=torch.float64)
    values[2] = 1.5
    total = sum(digits(reply).astype(np.int64) for reply in covered(list(values)))
    total = carried(total[: DOUBLE.digits * 2000].reshape(DOUBLE.digits, 2000))
    assert (total[0] == 2).all()
    assert stats.kstest(total[1:].ravel() / 2**32, "uniform").pvalue > 1e-4


def test_any_tree_of_tensors_comes_back_in_its_form():
    def tree(k):
        counts = torch.tensor([[k, -(2**40)]])
        return {("a", "b"): [counts, None], "c": (torch.tensor(k / 4), torch.empty(0, 3), "text")}

    total = add_masked(covered([tree(1), tree(2), tree(3)])).value
    (counts, nothing), (quarters, empty, text) = total.values()
    assert counts.dtype == torch.int64 and counts.tolist() == [[6, -3 * 2**40]]
    assert (nothing, quarters.item(), empty.shape, text) == (None, 1.5, (0, 3), "text")


def test_a_site_reads_its_own_reply_from_the_bytes_that_leave():
    own = torch.tensor([1e-200, -3.25, math.nan, -math.inf], dtype=torch.float64)
    reply = masks(2, 3).cover(Total(own), "")
    torch.testing.assert_close(
        masks(2, 3).uncover(reply).value, own, rtol=0, atol=0, equal_nan=True
    )


def test_any_sum_short_of_the_total_is_uniform():
    replies = [digits(reply).astype(np.int64) for reply in covered([torch.zeros(200)] * 4)]
    for chosen in ([0], [3], [0, 1], [1, 2, 3]):
        part = carried(sum(replies[k] for k in chosen).reshape(EXACT.digits, -1))
        # Seven such tests in this file fail by chance for one set of keys in a thousand.
        assert stats.kstest(part.ravel() / 2**32, "uniform").pvalue > 1e-4


@pytest.mark.parametrize("difference", ["payload", "lineage", "terms"])
def test_members_that_differ_in_what_they_were_asked_give_noise(difference):
    zeros = Total(torch.zeros(200))
    odd = masks(3, 3, b"other" if difference == "payload" else b"request")
    odd = replace(odd, terms="other") if difference == "terms" else odd
    replies = [masks(k, 3).cover(zeros, "") for k in (1, 2)]
    replies.append(odd.cover(zeros, "other" if difference == "lineage" else ""))
    with pytest.raises(pyrofed.StudyError, match="masks did not cancel"):
        add_masked(replies)
