import json
import os
import socket
import subprocess
import sys

import pytest
from pictures import make_classes

QUICK = ["--no-pretrained", "--size", "16", "--epochs", "4"]


def test_train_eval_and_predict_agree_in_json(shell, shapes, tmp_path):
    run = tmp_path / "run"
    results = []
    for command in (
        ["train", shapes, "--out", run, *QUICK],
        ["eval", run, shapes],
        ["predict", run, shapes / "val"],
    ):
        status, out, _ = shell(*command, "--json")
        assert status == 0
        results.append(json.loads(out))
    trained, scored, predicted = results
    right = [f"{os.sep}{row['label']}{os.sep}" in row["path"] for row in predicted]
    assert trained["top1"] == scored["top1"] == pytest.approx(100 * sum(right) / 18)
    for result in (trained, scored):
        assert (result["images"], result["classes"]) == (18, ["blue", "green", "red"])
        assert result["seconds"] > 0
    assert sum(predicted[0]["probabilities"].values()) == pytest.approx(1)


def test_the_summary_has_the_score_its_interval_and_the_next_command(shell, shapes, tmp_path):
    _, out, err = shell("train", shapes, "--out", tmp_path / "my run", *QUICK)
    assert "top-1 on 18 images (95% interval" in out
    assert f"trickbag predict '{tmp_path / 'my run'}'" in out
    assert "--schedule cosine" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing", "missing"),
        ("train empty", "empty"),
        ("train one", "only one class"),
        ("train two --model resnet81", "Did you mean resnet"),
        ("train two --mixupp 0.2", "Did you mean --mixup"),
        ("train two --recipe efficent", "Did you mean efficient"),
        ("train two --optimizer adam", "Did you mean adamw"),
        ("train two --epochs 0", "--epochs must be a number above 0"),
        ("train two --lr -1", "--lr must be"),
        ("train two --label-smoothing 1.5", "below 1"),
        ("train two --size 100000", "--size must be"),
        ("train two --batch-size many", "--batch-size must be"),
        ("train two --device cuda:99", "no cuda:99 device"),
        ("train two --weights w.pth", "Pickles are not read"),
        ("train two --teacher nobody --no-pretrained", "nobody"),
        ("train", "DATA"),
        ("trian two", "Did you mean train"),
        ("eval missing two", "does not exist"),
        ("predict two two", "not a run folder"),
        ("export two", "not a run folder"),
    ],
)
def test_bad_input_gets_status_2_and_one_plain_message(shell, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    make_classes(tmp_path / "one", {"red": 3})
    make_classes(tmp_path / "two", {"red": 3, "blue": 3})
    status, out, err = shell(*arguments.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "runs").exists()


def test_class_names_stay_text_in_the_terminal(shell, train, tmp_path):
    data = make_classes(tmp_path / "data", {"[red]a\x1b[2J": 5, "b": 5})
    _, out, _ = shell("predict", train(data).path, data)
    assert r"[red]a\x1b[2J" in out
    assert "\x1b" not in out


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "trickbag", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--no-zero-gamma" in done.stdout
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & {
        "torch",
        "numpy",
        "rich",
    }


def test_without_a_connection_the_message_offers_training_from_scratch(shapes, tmp_path):
    with socket.socket() as closed:  # Bound, so that nothing else has the port, and not listening.
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        }
        command = [sys.executable, "-m", "trickbag", "train", shapes, "--model", "resnet18"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | hub)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "--no-pretrained" in done.stderr


def test_the_demo_needs_no_download(shell, tmp_path):
    status, out, err = shell("train", "demo", "--epochs", "0.2", "--out", tmp_path / "run", "--json")
    assert status == 0
    assert "from scratch" in err
    assert json.loads(out)["top1"] > 25


def test_what_native_code_prints_stays_out_of_the_json(shell, monkeypatch):
    monkeypatch.setattr("trickbag.api.check", lambda data: os.write(1, b"[Gloo] connected") and {"images": 1})
    assert shell("check", "photos", "--json") == (0, '{"images": 1}\n', "[Gloo] connected")
