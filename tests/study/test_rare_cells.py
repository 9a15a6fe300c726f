"""A study stops before a sum over a handful of patients leaves, whatever its coordinator does."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from dishonest import Dishonest
from study_tools import NAMES, Trial, by_hand, sent

import pyrofed
from pyrofed import Rules, SiteError
from pyrofed.cli.app import main
from pyrofed.disclosure.census import Questionnaire
from pyrofed.results.describing import SquaresRequest
from pyrofed.study.protocol.differences import CensusQuestions
from pyrofed.study.protocol.masks import MaskedReply, NewSalt
from pyrofed.study.protocol.payloads import unpack
from pyrofed.study.protocol.sealed_counts import CensusRequest, SealedCounts, total_rows

MODEL = """\
import pyro, pyro.distributions as dist


def model(age, dialysis, y=None):
    b = pyro.sample("b", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
    with pyro.plate("rows", len(age)), pyro.poutine.mask(mask=~age.isnan()):
        pyro.sample("y", dist.Normal(b[0] + b[1] * age.nan_to_num() + b[2] * dialysis, 1.0), obs=y)
"""
ROWS = (61, 47, 83)


def tables(cases):
    rng = np.random.default_rng(0)
    return {
        name: pd.DataFrame(
            {
                "age": rng.integers(30, 90, rows).astype(float),
                "dialysis": 1 * (np.arange(rows) < count),
                "y": rng.normal(size=rows),
            }
        )
        for name, rows, count in zip(NAMES, ROWS, cases, strict=True)
    }


def trial_with(root, cases, **terms):
    return Trial.create(root, MODEL, tables(cases), **terms)


def answers(trial, number):
    return [unpack(reply) for _, reply in sent(trial.state(number), trial.site(number).invitation)]


def test_every_site_refuses_alike_before_any_sum_and_names_the_column(tmp_path):
    trial = trial_with(tmp_path, (0, 1, 0))
    sites = trial.sites()
    with pytest.raises(SiteError, match=r"in 'dialysis'\. Merge") as remote:
        trial.fit(trial.direct(sites))
    assert remote.value.code == "rare-cell" and str(remote.value).endswith("rules:\nmin_cell = 0")
    errors = {trial.log(number)[-2]["error"].split("RareCellError: ")[1] for number in range(3)}
    (error,) = errors
    assert "Fewer than 5 rows in the whole study have some value of 'dialysis'" in error
    assert all(type(answers(trial, number)[-1]) is SealedCounts for number in range(3))


def test_the_line_in_the_refusal_lets_the_same_study_go_on(tmp_path):
    trial = trial_with(tmp_path, (0, 1, 0))
    with pytest.raises(SiteError) as refusal:
        trial.fit(trial.direct())
    (tmp_path / "rules.toml").write_text(str(refusal.value).split("rules:\n")[1])
    actual = trial.fit(trial.direct(trial.sites(rules=tmp_path / "rules.toml")))
    assert actual.gaussian.loc.tolist() == pytest.approx(trial.in_process().gaussian.loc.tolist())


def test_a_trait_that_is_rare_only_at_each_site_passes_by_hand(tmp_path):
    trial = trial_with(tmp_path, (2, 2, 1))
    assert f"{sum(ROWS)} rows: converged" in repr(by_hand(trial.fit, trial.sites()))


def test_the_strictest_rule_binds_though_that_site_has_no_such_patient(tmp_path):
    trial = trial_with(tmp_path, (4, 0, 4))
    sites = [trial.site(n, rules=Rules(min_cell=least)) for n, least in enumerate((0, 9, 5))]
    with pytest.raises(SiteError, match="rare-cell") as refusal:
        trial.fit(trial.direct(sites))
    assert refusal.value.site == NAMES[1]


def test_without_masks_a_site_counts_only_its_own_rows(tmp_path):
    trial = trial_with(tmp_path, (20, 2, 20), masked=False, rules='unmasked = ["all"]')
    with pytest.raises(SiteError, match="dialysis") as refusal:
        trial.fit(trial.direct())
    assert refusal.value.site == NAMES[1]
    assert "Other sites' rows do not count" in trial.log(1)[-2]["error"]


def test_the_coordinator_learns_the_total_of_the_rows_and_no_sites_own(tmp_path):
    trial = trial_with(tmp_path, (2, 2, 2))
    pyrofed.describe(trial.direct())
    set_ups, counts = zip(*(answers(trial, number)[:2] for number in range(3)), strict=True)
    assert {reply.report.rows for reply in set_ups} == {0}
    # Each is uniform over 2³² values.
    assert total_rows(counts) == sum(ROWS) and min(own.rows for own in counts) > max(ROWS)


def test_a_review_shows_the_sites_own_counts(tmp_path):
    trial, shown = trial_with(tmp_path, (2, 3, 1)), []
    pyrofed.describe(trial.direct(trial.sites(review=lambda words: not shown.append(words))))
    assert "rows: int64 () 61" in shown[3] and "bearing: int64 (3,) [30 30  2]" in shown[3]


QUESTIONS = Questionnaire(("age", "dialysis", "y"), {"y": 0}, 3)


def census(coordinator, questions=QUESTIONS, turn=1):
    request = CensusRequest(turn, coordinator.keys, {}, CensusQuestions(questions, 1, 0))
    return tuple(coordinator.ask(number, request) for number in range(3))


def test_a_coordinator_that_skips_the_census_gets_no_sum_and_no_hint(tmp_path):
    coordinator = Dishonest(trial_with(tmp_path, (0, 1, 30)))
    assert {coordinator.ask(n, coordinator.request()) for n in range(3)} == {"other-counts"}


def test_a_census_must_cover_all_that_the_site_would_count(tmp_path):
    coordinator = Dishonest(trial_with(tmp_path, (2, 2, 2)))
    for less in ({"columns": ("age", "y")}, {"outcomes": {}}, {"dim": 0}):
        assert set(census(coordinator, replace(QUESTIONS, **less))) == {"wrongly-shaped-request"}
    whole = census(coordinator)
    assert isinstance(coordinator.ask(0, coordinator.request(census=whole)), MaskedReply)


def test_a_site_adds_nothing_to_the_squares_of_a_column_that_it_lacks(tmp_path):
    coordinator = Dishonest(trial_with(tmp_path, (2, 2, 2)))
    body = SquaresRequest(("only_at_lyon",), torch.zeros(1).double())
    request = coordinator.request(body=body, census=census(coordinator))
    assert coordinator.ask(0, request) == "wrongly-shaped-request"


def test_counts_cannot_be_altered_repeated_or_left_out(tmp_path):
    coordinator = Dishonest(trial_with(tmp_path, (1, 3, 0)))
    other = census(coordinator, replace(QUESTIONS, columns=("y", "dialysis", "age")))
    first, second, third = census(coordinator, turn=2)
    altered = replace(second, counts=bytes([second.counts[0] ^ 1]) + second.counts[1:])
    for passed in [
        (first, altered, third),
        (first, second, second),
        (first, second),
        (first, other[1], third),
        other,
        (first, second, "text"),
    ]:
        assert coordinator.ask(0, coordinator.request(3, census=passed)) == "other-counts"
    honest = coordinator.request(3, census=(first, second, third))
    assert coordinator.ask(0, honest) == "rare-cell\ndialysis"


def test_a_total_over_some_sites_cannot_lean_on_the_count_over_all(tmp_path):
    coordinator = Dishonest(trial_with(tmp_path, (1, 0, 30), rules="subsets = true\nmin_sites = 2"))
    request = coordinator.request(members={1: None, 2: None}, census=census(coordinator))
    assert coordinator.ask(0, request) == "rare-cell\ndialysis"


def test_a_restored_site_does_not_count_again_under_the_same_masks(tmp_path):
    trial = trial_with(tmp_path, (2, 2, 2))
    coordinator = Dishonest(trial)
    state, link = trial.state(0) / "state", coordinator.links[0]
    backup = state.read_bytes()
    census(coordinator)
    state.write_bytes(backup)
    coordinator.links[0] = link
    assert isinstance(census(coordinator)[0], NewSalt)


@pytest.mark.filterwarnings("ignore:.*has no value")
def test_a_description_leaves_out_what_rests_on_few_rows_and_keeps_the_rest_exact(tmp_path):
    data = tables((0, 1, 0))
    data[NAMES[0]].loc[5, "age"] = np.nan
    trial = Trial.create(tmp_path, MODEL, data)
    table, pooled = pyrofed.describe(trial.direct()), pd.concat(data.values())
    assert table.loc["dialysis", ["mean", "sd"]].isna().all()
    assert table.loc["age", ["count", "missing"]].isna().all()
    assert table.loc["y", ["count", "missing"]].tolist() == [sum(ROWS), 0]
    for name in ("age", "y"):
        expected = [pooled[name].mean(), pooled[name].std()]
        assert table.loc[name, ["mean", "sd"]].tolist() == pytest.approx(expected, rel=1e-12)


@pytest.mark.filterwarnings("ignore:.*has no value")
@pytest.mark.parametrize(("cases", "least"), [((2, 2, 2), 5), ((0, 1, 0), 0)])
def test_a_description_that_the_rule_allows_is_that_of_the_pooled_rows(cases, least, tmp_path):
    data = tables(cases)
    for own, count in zip(data.values(), cases, strict=True):
        own.loc[10 : 9 + count, "age"] = np.nan
    trial = Trial.create(tmp_path, MODEL, data, rules=f"min_cell = {least}")
    pd.testing.assert_frame_equal(pyrofed.describe(trial.direct()), pyrofed.describe(data))


def test_a_rehearsal_names_the_columns_at_risk_and_writes_nothing(tmp_path, capsys):
    trial = trial_with(tmp_path, (2, 30, 0))
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SystemExit) as ending:
        main(["rehearse", *map(str, trial.files(0))])
    printed = capsys.readouterr().out
    assert not ending.value.code and "This site would take part." in printed
    assert "At risk: 'dialysis'" in printed and "curvature: float64 (1, 3, 3)" in printed
    assert trial.site(1).rehearse().at_risk == trial.site(2).rehearse().at_risk == ()
    assert sorted(tmp_path.rglob("*")) == before


def test_a_rehearsal_gives_all_the_lines_that_a_site_would_need(tmp_path):
    trial = trial_with(tmp_path, (2, 30, 0), method=pyrofed.FedCEF(), rounds=3)
    refusal = trial.site(0).rehearse().refusal
    lines = [line for line in refusal.splitlines() if " = " in line]
    assert lines == ['unmasked = ["compressed"]', "min_cell = 0"]
    (tmp_path / "rules.toml").write_text("\n".join(lines))
    assert trial.site(0, rules=tmp_path / "rules.toml").rehearse().refusal is None
    with pytest.raises(SystemExit, match="1"):
        main(["rehearse", *map(str, trial.files(0))])
