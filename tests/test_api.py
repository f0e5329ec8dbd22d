import gc

import pytest

import trickbag


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(trained, was_enabled):
    gc.enable() if was_enabled else gc.disable()
    try:
        trickbag.load(trained.path)
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
