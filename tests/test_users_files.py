"""Nothing of the user's is lost, nothing private is shared, and nothing damaged is used."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pictures import QUICK, make_classes, same_weights, weights
from safetensors.torch import save_file

import trickbag
from trickbag import InputError


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "names",
    [
        "metrics.json checkpoint.safetensors request.json inventory.txt",
        "request.json .download.partial .lock .metrics.json.7.partial",
        ".notes.txt.7.partial",
        ".lock",
    ],
)
@pytest.mark.parametrize("text", ['{"accuracy": 0.9}', '{"format_version": 1}'])
def test_a_strangers_folder_is_left_as_it_is(shell, shapes, tmp_path, names, text):
    for name in names.split():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    for command in (["resume"], ["train", shapes, "--out"], ["ablate", shapes, "--out"]):
        assert shell(*command, tmp_path)[0] == 2
        assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["home/alice/runs", "elsewhere"])
def test_a_run_folder_does_not_name_its_owner_and_still_finds_its_sources(tmp_path, monkeypatch, out):
    home = tmp_path / "home/alice"
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    data = make_classes(home / "photos", {"blue": 6, "red": 6})
    (data / "red/empty.png").touch()
    shutil.copytree(data / "blue", data / "blue/again")
    teacher = trickbag.train(data, out=home / "models/teacher", **QUICK)
    run = trickbag.train(data, out=tmp_path / out / "run", teacher=teacher, **QUICK)
    assert not [path for path, content in contents(run.path).items() if b"alice" in content]
    assert same_weights(run, trickbag.train(data, out=tmp_path / "again", recipe=run.path))
    moved = trickbag.load(shutil.move(run.path, tmp_path / "moved"))
    assert moved.split["root"] == str(data)


def test_a_table_of_images_from_all_over_the_machine_trains(tmp_path):
    far = sorted(Path(__file__).with_name("stored").glob("1/data/train/*/*.png"))
    near = sorted(make_classes(tmp_path / "data", {"blue": 3, "red": 3}).glob("*/*.png"))
    (tmp_path / "all.csv").write_text("path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in far + near))
    assert trickbag.train(tmp_path / "all.csv", out=tmp_path / "run", **QUICK).metrics["images"] == 2
    with pytest.raises(InputError, match="never written to"):
        trickbag.train(tmp_path / "all.csv", out=tmp_path / "data/red/run", **QUICK)


@pytest.mark.parametrize("damage", ["a bit", "NaN, without a checksum"])
def test_damaged_weights_are_named(shell, trained, shapes, tmp_path, damage):
    file = shutil.copytree(trained.path, tmp_path / "run") / "model.safetensors"
    if damage == "a bit":
        content = bytearray(file.read_bytes())
        content[-5000] ^= 1
        file.write_bytes(content)
    else:
        save_file(weights(trained) | {"fc.bias": weights(trained)["fc.bias"] * np.nan}, file)
    for command in (
        ["predict", file.parent, shapes, "--json"],
        ["train", shapes, "--model", file.parent, "--out", tmp_path / "new"],
    ):
        status, printed, said = shell(*command)
        assert (status, printed) == (2, "")
        assert "model.safetensors is damaged" in said


@pytest.mark.parametrize("stretch", [slice(None), slice(800, 803)], ids=["all", "one pixel"])
def test_a_cache_of_zeros_changes_no_weight(train, tmp_path, monkeypatch, stretch):
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "cache"))
    sound = train()
    for file in (tmp_path / "cache").rglob("pixels"):
        np.memmap(file, mode="r+")[stretch] = 0
    assert same_weights(sound, train())


@pytest.mark.skipif(sys.platform != "linux", reason="It needs a shell and /dev/full.")
@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_command_goes_on_without_stderr(tmp_path, redirection):
    (make_classes(tmp_path, {"blue": 2, "red": 2}) / "stray.png").touch()  # It gets a note.
    command = f'"{sys.executable}" -m trickbag check "{tmp_path}" --json {redirection}'
    assert json.loads(subprocess.run(command, shell=True, check=True, capture_output=True).stdout)["images"] == 4


def test_prediction_leaves_the_hosts_allocator_alone(trained, shapes, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *_: pytest.fail("It reached for the C library."))
    assert len(trickbag.load(trained.path).predict(shapes / "val")) == 18
