"""The rule that undoes rounds, and what the server does with each kind of report."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from network_tools import Regression, fit, linear

from pyrofed.baselines import FedAvg
from pyrofed.io.records import unflatten
from pyrofed.methods.minibatch.backoff import Backoff, UndoRule
from pyrofed.methods.minibatch.loss_monitor import LastLoss, LossMonitor


@pytest.mark.parametrize(("loss", "limit"), [(0.1, 1.1), (5.0, 10.0), (-0.5, 0.5), (-3.0, 0.0)])
def test_a_round_may_add_a_nat_or_the_losss_own_size(loss, limit):
    assert float(UndoRule().limit(torch.tensor(loss))) == pytest.approx(limit)


def test_a_bad_round_halves_the_step_and_eight_good_ones_restore_it():
    rule = UndoRule()
    backoff, factors = rule.after_bad(Backoff()), []
    for _ in range(10):
        factors.append(backoff.step_factor)
        backoff = rule.recovered(backoff)
    assert factors == pytest.approx([2 ** (n / 8 - 1) for n in range(9)] + [1])


def test_escalating_halvings_start_over_after_a_good_round():
    rule, backoff = UndoRule(escalates=True, most_halvings=6), Backoff()
    for _ in range(3):
        backoff = rule.after_bad(backoff)
    assert backoff.halvings == 1 + 2 + 3
    assert not rule.gives_up(backoff)
    backoff = rule.after_bad(rule.after_good(backoff))
    assert backoff == Backoff(undone=4, undone_in_a_row=1, halvings=7)
    assert rule.gives_up(backoff)


def test_a_client_compares_the_servers_point_with_its_own_last_loss():
    def column(*values):
        return torch.tensor(values)[:, None]

    last = LastLoss(loss=column(2.0, 0.0), known=column(1.0, 0.0))
    report = last.report(UndoRule(), column(10.0, 20.0), column(5.0, 5.0), column(1.0, 11.0))
    # The second client is new, so the point can only be compared with itself.
    assert torch.equal(report.excess_before, column(10 * (5.0 - 4), 20 * (5.0 - 10)))
    assert torch.equal(report.excess_after, column(10 * (1.0 - 10), 20 * (11.0 - 10)))
    assert torch.equal(report.new_rows, column(0.0, 20.0))


@pytest.mark.parametrize("excess", [1.0, math.nan])
@pytest.mark.parametrize(("field", "goes_back_to"), [("excess_after", 2), ("excess_before", 1)])
def test_bad_training_is_repeated_and_a_bad_point_is_left(field, goes_back_to, excess):
    requests = []

    @dataclass(frozen=True, kw_only=True)
    class BadThirdRound(FedAvg):
        def server_step(self, server, progress, total):
            requests.append(progress.request)
            if len(requests) == 3:
                total = replace(total[0], **{field: torch.tensor([[excess]])}), total[1]
            return super().server_step(server, progress, total)

    fit(linear, Regression().clients, BadThirdRound(epochs=1), 5)
    assert torch.equal(requests[3].loc, requests[goes_back_to].loc)
    assert [request.step_factor for request in requests[:5]] == [1, 1, 1, 0.5, 0.5**0.875]


def test_a_monitor_is_read_as_release_0_1_0_stored_it():
    text = '{"Watch":{"mark":2.0,"since_mark":3,"undone":4,"caution":0.5}}'
    expected = LossMonitor(at_last_gain=2.0, rounds_since_gain=3, undone=4, halvings=0.5)
    assert unflatten(text, {}) == expected
