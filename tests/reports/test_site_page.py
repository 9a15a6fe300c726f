"""A site's page lists the very replies that left, and by default none of its own figures."""

import stat

import pytest
from plan_tools import HEAD, QUESTIONS, PlanTrial, hospitals
from report_tools import parsed, rows, section, value
from study_tools import COMPRESSED, LASSO, Trial

import pyrofed
from pyrofed.cli.app import main

OWN = '[analyses.pull]\nkind = "influence"\n'


def page_of(trial, name="Oslo", **options):
    return pyrofed.site_report(trial.study.invitations[name], folder=trial.root / name, **options)


def readers(soup):
    return {
        what: cells[1] for what, cells in rows(section(soup, "What left the site").table).items()
    }


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    questions = ("table1", "average", "influence")
    trial = PlanTrial.create(
        tmp_path_factory.mktemp("sent"), HEAD + QUESTIONS + OWN, questions=questions
    )
    trial.run()
    return trial


def test_each_reply_is_listed_with_who_can_read_it(trial):
    soup = parsed(page_of(trial))
    lengths = [value(row("td")[-1].text) for row in section(soup, "Each reply").tbody("tr")]
    assert lengths == [path.stat().st_size for path in sorted(trial.root.glob("Oslo/sent/*.reply"))]
    assert len(lengths) == trial.exchanges
    assert readers(soup) == {
        **dict.fromkeys(["Set-up", "Answer to “influence”"], "The coordinator"),
        **dict.fromkeys(["Census", "Tally"], "The sites, in total"),
        **dict.fromkeys(
            ["Round of a fit", "Correction of a fit", "Answer to “table1”", "Answer to “average”"],
            "The coordinator, in total",
        ),
    }


def test_the_sites_own_figures_come_only_on_request_and_in_a_private_file(trial):
    plain, whole = page_of(trial), page_of(trial, path=trial.root / "all.html", contents=True)
    assert "unmasked:" not in plain.html and "unmasked:" in parsed(whole).text
    assert stat.S_IMODE((trial.root / "all.html").stat().st_mode) == 0o600
    assert trial.site("Oslo").invitation.site.key not in whole.html


def test_a_refusal_and_a_withdrawal_show_their_codes_and_no_error(tmp_path):
    name = "<i>Oslo"
    data = hospitals([name, "Lyon", "Kobe"])
    data[name].loc[3, "arm"] = "Jane Doe"
    trial = PlanTrial.create(tmp_path, HEAD, data)
    with pytest.raises(pyrofed.PyrofedError, match="Jane"):
        trial.site(name).run(once=True)
    trial.site(name).withdraw()
    soup = parsed(page_of(trial, name))
    assert list(readers(soup)) == ["The code “bad-data”", "The code “withdrawn”"]
    assert soup.h1.text == f"What {name} sent" and "has withdrawn" in soup.header.text
    assert "Jane" not in soup.text and "Traceback" not in soup.text


def test_a_changed_or_lost_copy_and_a_damaged_log_are_pointed_out(tmp_path):
    trial = PlanTrial.create(tmp_path, HEAD)
    trial.advance(3)
    changed, lost, _ = sorted(tmp_path.glob("Oslo/sent/*.reply"))
    changed.write_bytes(b"other")
    lost.unlink()
    with open(tmp_path / "Oslo/log.jsonl", "a") as log:
        log.write('{"time": "20')
    text = parsed(page_of(trial)).text
    for words in ("2 replies could not", "copy differs", "copy is missing", "Line 4 of the log"):
        assert words in text


def test_an_amended_study_needs_the_latest_invitation_and_shows_all_replies(tmp_path):
    trial = PlanTrial.create(tmp_path, HEAD)
    trial.run()
    before, first = trial.exchanges, trial.study.invitations["Oslo"]
    trial.study.amend(new_rows=True)
    trial.run()
    soup = parsed(page_of(trial, contents=True))
    listed = [row.td.text for row in section(soup, "Each reply").tbody("tr")]
    assert len(listed) == before + trial.exchanges and listed[before].startswith("Set-up")
    assert "could not be checked" not in soup.text
    with pytest.raises(pyrofed.SettingsError, match="Give the latest"):
        pyrofed.site_report(first, folder=tmp_path / "Oslo")


def test_the_command_says_that_compressed_rounds_had_no_mask(tmp_path, capsys):
    trial = Trial.create(tmp_path, LASSO, rules=COMPRESSED, method=pyrofed.FedCEF(), rounds=2)
    command = ["site-report", str(trial.files(0)[0]), "--out", str(tmp_path / "sent.html")]
    with pytest.raises(SystemExit):
        main(command)
    assert "has sent nothing yet" in capsys.readouterr().err
    trial.fit(trial.direct())
    with pytest.raises(SystemExit):
        main([*command, "--state", str(trial.state(0))])
    soup = parsed(pyrofed.Page((tmp_path / "sent.html").read_text("utf-8")))
    assert readers(soup)["Round of a fit"] == "The coordinator"
