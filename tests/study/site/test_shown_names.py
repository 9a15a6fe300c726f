"""`pyrofed inspect` and docs/privacy.md use the names under which records are stored."""

import re
from pathlib import Path

from study_tools import LASSO, Trial

from pyrofed.io.records import record, stored_fields
from pyrofed.study.protocol.payloads import pack
from pyrofed.study.protocol.sealing import Kind, Message
from pyrofed.study.site.inspection import describe_message


@record("StoredName", renamed={"new": "old"})
class Renamed:
    new: int


def test_a_renamed_record_is_shown_as_it_is_stored(tmp_path):
    invitation = Trial.create(tmp_path, LASSO).site(0).invitation
    sealed = invitation.seal.encrypt(Message(Kind.ANSWER, 1, "00" * 32, pack(Renamed(3))))
    assert describe_message(invitation, sealed).endswith("content: user.StoredName\n  old: 3")


def test_every_name_on_the_privacy_page_is_a_stored_one():
    page = (Path(__file__).parents[3] / "docs/privacy.md").read_text("utf-8")
    rows = page.split("| When |")[1].split("\n\n")[0].splitlines()
    names = {name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[-2])}
    stored = stored_fields()
    assert names and names <= {*stored, *(name for own in stored.values() for name in own)}
