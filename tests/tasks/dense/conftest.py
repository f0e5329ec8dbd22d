import pytest
from rectangles import DENSE, make_boxes, make_masks

import trickbag


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    return make_boxes(tmp_path_factory.mktemp("boxes"), {"train": 24, "valid": 6, "test": 2})


@pytest.fixture(scope="session")
def masks(tmp_path_factory):
    return make_masks(tmp_path_factory.mktemp("masks"), {"train": 16, "val": 5})


@pytest.fixture(scope="session")
def detector(boxes, tmp_path_factory):
    return trickbag.train(boxes, out=tmp_path_factory.mktemp("detector") / "run", **DENSE | {"epochs": 14})


@pytest.fixture(scope="session")
def segmenter(masks, tmp_path_factory):
    options = DENSE | {"epochs": 12, "size": 64, "resize": "pad", "lr": 0.01}
    return trickbag.train(masks, out=tmp_path_factory.mktemp("segmenter") / "run", **options)


@pytest.fixture
def train(tmp_path):
    """Train for a moment, into a new folder."""
    numbers = iter(range(1000))

    def run(data, **options):
        return trickbag.train(data, out=tmp_path / "runs" / str(next(numbers)), **DENSE | {"epochs": 0.5} | options)

    return run
