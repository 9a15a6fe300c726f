"""The findings of a study's analyses, in the coordinator's folder."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from pyrofed.io.atomic import discard, writing
from pyrofed.io.private import PRIVATE_FOLDER
from pyrofed.plans.analysis_plan import AnalysisPlan
from pyrofed.plans.findings import Finding, Findings
from pyrofed.plans.stored import read_finding, write_finding
from pyrofed.results.result import Result
from pyrofed.results.saved.loading import load
from pyrofed.study.coordinator.folder import StudyFolder


@dataclass(frozen=True)
class StoredFindings:
    folder: StudyFolder
    plan: AnalysisPlan

    def findings(self) -> Findings:
        found = (self.read(name) for name in self.plan.analyses)
        return Findings(self.plan, {finding.name: finding for finding in found if finding})

    def read(self, name: str) -> Finding | None:
        path = self._file(name, self.folder.work)
        finding = read_finding(path) if path.exists() else None
        saved = self.result_file(name, self.folder.work)
        if name not in self.plan.fits or (finding and finding.error) or not saved.exists():
            return finding
        result = load(saved, self.plan.models[name])
        # Release 0.1.0 stored only the result.
        return replace(finding or Finding(name, "fit", rows=result._record.rows), result=result)

    def write(self, finding: Finding) -> None:
        path = self._file(finding.name, self.folder.work)
        _make_folder_of(path)
        result = finding.result
        if not isinstance(result, Result):
            write_finding(path, finding)
            return
        finding = replace(finding, result=None)
        saved = self.result_file(finding.name, self.folder.work)
        if saved.exists() and path.exists() and read_finding(path) == finding:
            return
        # What was found about an earlier result of this fit no longer holds.
        for name, inquiry in self.plan.document.inquiries.items():
            if inquiry.needs_results and finding.name in inquiry.of:
                discard(self._file(name, self.folder.work))
        result.save(saved)
        write_finding(path, finding)

    def copy(self, name: str, new: StoredFindings, its_name: str, work: Path) -> None:
        """To the ``work`` folder of an amendment, in whose plan it has ``its_name``."""
        finding = self.read(name)
        if finding is None or finding.error or finding.result is None:
            return
        path = new._file(its_name, work)
        _make_folder_of(path)
        if isinstance(finding.result, Result):
            finding = replace(finding, result=None)
            with writing(path, "result"):
                shutil.copy(
                    self.result_file(name, self.folder.work), new.result_file(its_name, work)
                )
        write_finding(path, replace(finding, name=its_name))

    def result_file(self, name: str, work: Path) -> Path:
        if self.plan.is_one_model:
            return work / self.folder.result.name
        return self._file(name, work).with_suffix(".safetensors")

    def _file(self, name: str, work: Path) -> Path:
        """The kind comes first, since Windows keeps names such as "aux" for itself."""
        return work / self.folder.results.name / f"{self.plan.analyses[name].kind}-{name}.json"


def _make_folder_of(path: Path) -> None:
    with writing(path, "finding"):
        path.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
