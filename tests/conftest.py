import os
import signal

import pytest
import timm
import torch
from pictures import QUICK, make_classes
from safetensors.torch import save_file

import trickbag


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_one_thread(tmp_path_factory):
    os.environ["TRICKBAG_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_works():
    """A shell starts its background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Three easy classes, with 16 training and 6 validation images each."""
    root = tmp_path_factory.mktemp("shapes")
    make_classes(root / "train", {"blue": 16, "green": 16, "red": 16}, seed=1)
    make_classes(root / "val", {"blue": 6, "green": 6, "red": 6}, seed=2)
    return root


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory):
    """A finished run of an unmodified timm network that has learnt `shapes`."""
    out = tmp_path_factory.mktemp("trained") / "run"
    return trickbag.train(shapes, out=out, **QUICK | {"model": "test_resnet", "small_stem": False, "epochs": 6})


@pytest.fixture(scope="session")
def foreign_weights(tmp_path_factory):
    """Stands in for downloaded weights: a test_resnet with 1,000 classes, none of whose values is initial."""
    torch.manual_seed(0)
    state = timm.create_model("test_resnet").state_dict()
    path = tmp_path_factory.mktemp("weights") / "foreign.safetensors"
    save_file({k: v + 0.05 * torch.rand_like(v) if v.is_floating_point() else v for k, v in state.items()}, path)
    return path


@pytest.fixture
def train(shapes, tmp_path):
    """Train for a moment, into a new folder."""
    numbers = iter(range(1000))

    def run(data=shapes, **options):
        return trickbag.train(data, out=tmp_path / "runs" / str(next(numbers)), **QUICK | options)

    return run


@pytest.fixture
def shell(capfd):
    """Run the command line in this process; returns (status, stdout, stderr)."""
    from trickbag.cli import main

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capfd.readouterr()

    return run
