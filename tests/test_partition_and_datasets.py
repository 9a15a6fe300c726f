"""Partitioners, the readers of image files, and the networks study on made-up images."""

import gzip
import pickle
import sys
from urllib.error import URLError

import numpy as np
import pytest
import torch

from inference import output
from inference.networks import __main__ as study
from inference.networks import architectures, methods, metrics, splits
from pyrofed import FileError, PyrofedError, SettingsError, datasets, partition

LABELS = torch.arange(6000) % 10
PIXELS = np.random.default_rng(0).integers(256, size=(600, 4, 4), dtype=np.uint8)


@pytest.mark.parametrize(
    "deal",
    [
        lambda seed: partition.iid(6000, 70, seed),
        lambda seed: partition.dirichlet(LABELS, 70, 0.01, 0.05, seed),
        lambda seed: partition.shards(LABELS, 70, 3, seed),
    ],
    ids=["iid", "dirichlet", "shards"],
)
def test_every_row_goes_to_one_client_and_every_client_gets_some(deal):
    parts = deal(0)
    assert len(parts) == 70
    assert min(map(len, parts)) > 0
    assert torch.equal(torch.cat(parts).sort().values, torch.arange(6000))
    assert torch.equal(torch.cat(parts), torch.cat(deal(0)))
    assert not torch.equal(torch.cat(parts), torch.cat(deal(1)))


def test_two_shards_give_equal_clients_with_at_most_two_classes():
    for rows in partition.shards(LABELS, 20):
        assert len(rows) == 300
        assert len(LABELS[rows].unique()) <= 2


@pytest.mark.parametrize("concentration", [0.1, 0.5, 5.0])
def test_clients_mixes_are_as_uneven_as_a_dirichlets(concentration):
    parts = partition.dirichlet(LABELS, 100, concentration)
    mixes = torch.stack([LABELS[rows].bincount(minlength=10) / len(rows) for rows in parts])
    # Over 100 clients, E‖mix‖² is known to about 4%.
    expected = (concentration + 1) / (10 * concentration + 1)
    assert mixes.square().sum(1).mean() == pytest.approx(expected, rel=0.15)


def test_more_clients_than_rows_are_refused():
    with pytest.raises(SettingsError, match="enough for 5 clients"):
        partition.shards(LABELS[:10], 6)


def idx(array):
    sizes = b"".join(size.to_bytes(4) for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


@pytest.fixture
def folder(tmp_path):
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx(np.arange(600) % 3))
    return tmp_path


def test_idx_files_are_read_gzipped_or_plain(folder):
    x, y = datasets.load("mnist", folder)
    assert torch.equal(x, torch.tensor(PIXELS)[:, None] / 255)
    assert torch.equal(y, torch.arange(600) % 3)


def test_cifar_100_gives_the_fine_label_and_channels_first(tmp_path):
    (tmp_path / "test.bin").write_bytes(bytes([4, 77, *[255] * 1024, *[0] * 2048]) * 2)
    x, y = datasets.load("cifar-100", tmp_path, train=False)
    assert y.tolist() == [77, 77]
    assert x.mean((2, 3)).tolist() == [[1, 0, 0]] * 2


def test_missing_and_truncated_files_are_named(folder):
    (folder / "train-labels-idx1-ubyte").write_bytes(idx(np.arange(600))[:-1])
    with pytest.raises(FileError, match=r"train-labels-idx1-ubyte.* truncated"):
        datasets.load("fashion-mnist", folder)
    with pytest.raises(FileError, match="data_batch_1"):
        datasets.load("cifar-10", folder)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """The real torchvision, with an empty cache and no network."""

    def refuse(*arguments, **options):
        raise URLError("offline")

    for module in ("mnist", "cifar"):
        monkeypatch.setattr(f"torchvision.datasets.{module}.download_and_extract_archive", refuse)
    monkeypatch.setattr(datasets, "CACHE", tmp_path / "cache")
    return tmp_path / "cache"


def test_torchvisions_download_is_read_from_the_cache_or_as_a_folder(offline, folder):
    (raw := offline / "FashionMNIST" / "raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(idx(PIXELS))
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(idx(np.arange(600) % 3))
    for where in (None, offline):
        found, expected = (datasets.load("fashion-mnist", path) for path in (where, folder))
        assert all(map(torch.equal, found, expected))


def test_torchvisions_cifar_comes_with_its_channels_first(offline, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *arguments: True)
    (batches := offline / "cifar-10-batches-py").mkdir(parents=True)
    red = np.array([[255] * 1024 + [0] * 2048] * 2, np.uint8)
    (batches / "test_batch").write_bytes(pickle.dumps({"data": red, "labels": [3, 1]}))
    (batches / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    x, y = datasets.load("cifar-10", train=False)
    assert (x.mean((2, 3)).tolist(), y.tolist()) == ([[1, 0, 0]] * 2, [3, 1])


@pytest.mark.parametrize("name", ["mnist", "cifar-100"])
def test_a_failed_download_names_the_way_round(offline, name):
    with pytest.raises(FileError, match="pass their `folder`"):
        datasets.load(name)


def test_without_torchvision_its_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.datasets", None)
    with pytest.raises(PyrofedError, match="vision"):
        datasets.load("cifar-10")


@pytest.mark.parametrize(
    ("name", "shape", "weights"),
    [
        ("mlp", (1, 28, 28), 178_110),
        ("cnn", (3, 32, 32), 797_962),
        ("resnet20", (3, 32, 32), 269_722),
    ],
)
def test_the_networks_have_their_usual_sizes(name, shape, weights):
    module = architectures.ARCHITECTURES[name](shape, 10)
    assert sum(parameter.numel() for parameter in module.parameters()) == weights
    assert module(torch.zeros(2, *shape)).shape == (2, 10)


def test_every_method_has_the_same_number_of_trials():
    for entry in methods.METHODS.values():
        for split in splits.SPLITS:
            settings = [entry.method(**trial.settings) for trial in entry.trials(split)]
            assert len(settings) == methods.MOST_TRIALS


def test_the_studys_figures_on_a_case_worked_by_hand():
    found = metrics.figures(torch.tensor([[0.75, 0.25]] * 4), torch.tensor([0, 0, 1, 1]))
    assert found == pytest.approx({"accuracy": 50, "NLL": -np.log(0.75 * 0.25) / 2, "ECE": 0.25})


def test_the_study_tunes_prints_and_plots(folder, monkeypatch, capsys):
    monkeypatch.setattr(output, "OUT", folder / "out")
    np.savez(folder / "owners.npz", dir10=np.arange(600) % 3 - 1)
    data = ["--folder", str(folder), "--owners", str(folder / "owners.npz")]
    short = ["--rounds", "1", "--epochs", "1", "--draws", "2", "--trials", "2", "--quiet"]
    study.main([*data, *short, "--method", "ivon-admm", "fedavg"])
    printed = capsys.readouterr().out
    assert printed.count("validation NLL") == 4
    assert "ensemble ECE" in printed
    assert (folder / "out" / "networks-dir10.png").exists()
