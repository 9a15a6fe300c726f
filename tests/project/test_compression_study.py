"""The study runs from files of each kind, and counts its traffic rightly."""

import numpy as np
import pytest

from inference.compression.__main__ import main


def write_mnist(folder, rng):
    for part in ("train", "t10k"):
        for name, values in (
            ("images-idx3", rng.integers(256, size=(40, 28, 28))),
            ("labels-idx1", np.arange(40) % 10),
        ):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            (folder / f"{part}-{name}-ubyte").write_bytes(header + values.astype("u1").tobytes())


def write_cifar(folder, rng):
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = np.column_stack([np.arange(10), rng.integers(256, size=(10, 3072))])
        (folder / f"{name}.bin").write_bytes(records.astype("u1").tobytes())


@pytest.mark.parametrize("dataset, write", [("mnist", write_mnist), ("cifar-10", write_cifar)])
def test_the_study_reports_both_downlinks(dataset, write, tmp_path, monkeypatch, capsys):
    write(tmp_path, np.random.default_rng(0))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("inference.compression.problem.CLIENTS", 2)
    main(
        [
            "--dataset",
            dataset,
            "--folder",
            str(tmp_path),
            "--rounds",
            "3",
            "--lr",
            "0.01",
            "--quiet",
        ]
    )
    table = capsys.readouterr().out.partition("After 3 rounds")[2]
    rows = [line.split("|")[1:-1] for line in table.splitlines() if line.startswith("|")]
    saved = {row[0].strip(): float(row[6]) for row in rows[2:]}
    # Of six dense messages, the first downlink remains, and with the paper's downlink all three.
    # Dead units shorten the uncompressed run's downlinks, which lowers both savings.
    assert 75 < saved["Top-1%"] < 83.4 and 40 < saved["Top-1%, dense downlink"] < 50
    assert (tmp_path / "out" / f"compression-{dataset}.png").exists()
