import functools
import os
from pathlib import Path

import pytest
import torch
from helpers import TOY, p2v

from p2v.data import generated


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="show the card to the tests, for tests/test_on_cuda.py")


def pytest_configure(config):
    """The suite means the same on every machine: bit-identical runs and two processes need the CPU."""
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        torch.backends.mps.is_available = functools.cache(lambda: False)  # the compiler unwraps that cache


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    os.environ["P2V_DATA"] = str(tmp_path_factory.mktemp("prepared"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("P2V_DATA", str(tmp_path / "prepared"))


@pytest.fixture(scope="session")
def shared():
    """Real data and the outputs of the authors' code, which are not part of this repository."""
    if not os.environ.get("P2V_TEST_DATA"):
        pytest.skip("P2V_TEST_DATA is not set")
    return Path(os.environ["P2V_TEST_DATA"])


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Ten classes with part labels: 4 training and 2 test shapes each."""
    folder = tmp_path_factory.mktemp("source") / "shapes"
    generated.write_folder(folder, train=4, test=2, points=160)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, shapes):
    """Toy runs of each kind."""
    runs = tmp_path_factory.mktemp("runs")
    common = ["--data", shapes, "--up", "y", "--aligned", *TOY]
    p2v("pretrain", "small", "--out", runs / "backbone", "--epochs", 2, *common)
    start = ["--checkpoint", runs / "backbone", "--epochs", 8, "--set", "head.width=16"]
    p2v("finetune", "--task", "classification", "--out", runs / "classifier", *start, *common)
    p2v("finetune", "small-segmentation", "--out", runs / "segmenter", *start, *common)
    return runs
