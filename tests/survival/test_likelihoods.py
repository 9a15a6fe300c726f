"""The two likelihoods, alone and in hand-written models."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate
from statsmodels.duration.survfunc import SurvfuncRight
from survival_tools import assert_near_maximum, pooled_cox, pregnancies, stays

import pyrofed
from pyrofed.model.validation import packing
from pyrofed.survival import PartialLikelihood, SmoothBaseline

COVARIATES = ["aged_80", "urgent", "emergency"]


def tensors(table, *names):
    return [torch.tensor(table[name].to_numpy(float)) for name in names]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("has_strata", [False, True])
def test_the_partial_likelihood_and_its_derivatives_are_statsmodels(is_late, has_strata):
    table = stays().assign(ward=lambda t: t["hospital"].factorize()[0] % 7)
    x, time, event, entry, ward = tensors(table, COVARIATES, "days", "died", "entry", "ward")
    entry, ward = entry if is_late else None, ward if has_strata else None
    options = {"entry": table["entry"]} if is_late else {}
    pooled = pooled_cox(table, COVARIATES, strata=table["ward"] if has_strata else None, **options)

    def total(beta):
        return PartialLikelihood(x @ beta + 1000, time, entry, ward).log_prob(event).sum()

    beta = torch.tensor([0.4, -1.0, 2.0]).double()
    assert float(total(beta)) == pytest.approx(pooled.loglike(beta.numpy()), rel=1e-11)
    np.testing.assert_allclose(torch.func.grad(total)(beta), pooled.score(beta.numpy()), rtol=1e-8)
    hessian = torch.autograd.functional.hessian(total, beta)
    np.testing.assert_allclose(hessian, pooled.hessian(beta.numpy()), rtol=1e-8)


def test_a_row_is_not_at_risk_at_the_time_of_its_entry():
    time, event, entry = torch.tensor([[2.0, 5, 5], [1, 0, 0], [0, 0, 2]])
    terms = PartialLikelihood(torch.zeros(3), time, entry).log_prob(event)
    assert terms.tolist() == pytest.approx([-np.log(2), 0, 0])


def test_extreme_coefficients_give_a_finite_and_poor_likelihood():
    x, time, event, entry = tensors(stays(), "urgent", "days", "died", "entry")
    beta = torch.tensor([[0.0], [-2000.0], [2000.0]], requires_grad=True)
    totals = PartialLikelihood(beta * x, time, entry).log_prob(event).sum(-1)
    assert (totals[1:] < 10 * totals[0]).all()
    assert torch.autograd.grad(totals.sum(), beta)[0].isfinite().all()


def stratified(aged_80, urgent, emergency, days, died):
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
    log_risk = beta[0] * aged_80 + beta[1] * urgent + beta[2] * emergency
    with pyro.plate("stays", len(days)):
        pyro.sample("died", PartialLikelihood(log_risk, days), obs=died)


def test_clients_are_strata_however_large_or_small_and_with_or_without_events(monkeypatch):
    monkeypatch.setattr(packing, "BATCH_ROWS", 64)  # so that whole rows would be cut up
    table = stays()
    table = table.assign(hospital=table["hospital"].where(table["hospital"] > "H44", "rest"))
    table.loc[table["hospital"] == "H50", "died"] = 0
    posterior = pyrofed.fit(stratified, table.groupby("hospital"), coupled_rows=True)
    fitted = pooled_cox(table, COVARIATES, strata=table["hospital"]).fit()
    assert_near_maximum(posterior.summary(), fitted)


def test_a_partial_likelihood_is_refused_unless_its_coupling_is_declared():
    with pytest.raises(pyrofed.ModelError, match="coupled_rows=True"):
        pyrofed.fit(stratified, {"all": stays()})


def test_the_cumulative_hazard_is_the_integral_of_the_hazard_also_beyond_the_horizon():
    baseline = SmoothBaseline(30.0)
    coefficients = torch.linspace(-0.3, 0.2, 12).double()
    times = torch.linspace(0, 45, 90_001).double()
    rows = baseline.given(coefficients, torch.tensor(0.3), times)
    integral = integrate.cumulative_trapezoid(rows.log_hazard.exp(), times, initial=0)
    # The rule's error is half a step times the hazard's total jumps, about 1e-4.
    np.testing.assert_allclose(rows.cumulative_hazard, integral, atol=3e-4)
    late = baseline.given(coefficients, torch.tensor(0.3), times[-1:], entry=times[20_000])
    assert float(late.cumulative_hazard) == pytest.approx(integral[-1] - integral[20_000], abs=3e-4)


def test_a_smooth_baseline_follows_the_pooled_curve_where_the_hazard_rises_steeply():
    baseline = SmoothBaseline(259.0)

    def model(days, ended):
        follow_up = baseline(pyro.sample("intercept", dist.Normal(0.0, 5.0)), days)
        with pyro.plate("pregnancies", len(days)):
            pyro.sample("ended", follow_up, obs=ended)

    table = pregnancies()
    posterior = pyrofed.fit(model, table.groupby("hospital"))
    assert set(posterior.evaluators.values()) == {"batched over clients and draws"}
    draws = posterior.sample(2000)
    pooled = SurvfuncRight(table["days"], table["ended"])
    days = torch.tensor(pooled.surv_times)
    risk = baseline.given(draws["baseline"], draws["intercept"][:, None], days).mean.mean(0)
    # Both estimate one curve from the same rows, so they differ by less than its own noise.
    assert (np.abs(1 - risk.numpy() - pooled.surv_prob) < 2 * pooled.surv_prob_se).all()
