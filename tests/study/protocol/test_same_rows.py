"""Two sites with the same rows are refused at set-up, by checksums that give no row away."""

import numpy as np
import pandas as pd
import pytest
import torch
from study_tools import LASSO, NAMES, Trial, assert_same_posterior, by_hand, tables

import pyrofed
from pyrofed.study.protocol.checksums import checksums
from pyrofed.tables.options import TableOptions


def with_a_copy(root, change):
    data = tables()
    return Trial.create(root, LASSO, data | {NAMES[2]: change(data[NAMES[0]])})


@pytest.mark.parametrize(
    "change", [lambda rows: rows, lambda rows: rows.sample(frac=1, random_state=0).iloc[:, ::-1]]
)
def test_a_site_with_anothers_rows_is_named_and_can_mend_its_file(tmp_path, change):
    trial = with_a_copy(tmp_path, change)
    with pytest.raises(pyrofed.DataError, match=r"'Oslo' and '神戸\\n' have the same rows"):
        by_hand(trial.fit, trial.sites())
    tables()[NAMES[2]].to_csv(trial.files(2)[2], index=False)
    assert_same_posterior(by_hand(trial.fit, trial.sites()), trial.in_process())


def test_a_site_can_say_that_the_rows_are_meant(tmp_path):
    trial = with_a_copy(tmp_path, lambda rows: rows)
    sites = [trial.site(0), trial.site(1), trial.site(2, options=TableOptions(repeated_rows=True))]
    assert_same_posterior(trial.fit(trial.direct(sites)), trial.in_process())


def test_a_study_goes_on_if_the_report_that_was_taken_had_no_checksums(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    for site in trial.sites(options=TableOptions(repeated_rows=True)):
        site.run(once=True)
    with pytest.raises(pyrofed.AwaitingSites):
        trial.fit()
    (tmp_path / "empty").mkdir()
    trial.site(0).run(once=True, exchange=tmp_path / "empty")
    assert_same_posterior(by_hand(trial.fit, trial.sites()), trial.in_process())


def test_a_site_refuses_a_frame_that_holds_its_rows_twice(tmp_path):
    trial = Trial.create(tmp_path, LASSO)
    site = pyrofed.Site(*trial.files(0)[:2], pd.concat([tables()["Oslo"]] * 2))
    with pytest.raises(pyrofed.PyrofedError, match="60 rows would count twice"):
        site.run(once=True)


def test_checksums_depend_on_the_study_and_on_every_value():
    rows = torch.tensor(np.random.default_rng(0).normal(size=(30, 2)))
    changed = rows.clone()
    changed[7, 1] += 0.01
    usual = set(checksums("one", [rows]))
    assert len(usual) == 2 and usual == set(checksums("one", [rows.flip(1)]))
    assert not usual & {*checksums("other", [rows]), *checksums("one", [changed])}


def test_rows_that_could_be_guessed_get_no_checksum():
    rng = np.random.default_rng(0)
    few, many = (torch.tensor(rng.integers(2, size=(rows, 2))) for rows in (30, 3000))
    design = torch.arange(200.0), torch.arange(200) % 4, torch.zeros(200)
    assert checksums("study", [few]) == checksums("study", design) == ()
    # Their order cannot be guessed, but their four counts can.
    assert len(checksums("study", [many])) == 1
    assert checksums("study", [many[np.lexsort(many.numpy().T)]]) == ()
