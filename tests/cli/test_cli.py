import io
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from pictures import make_classes
from rectangles import make_boxes

from trickbag.cli import main
from trickbag.cli.arguments import parse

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
    assert f"Report: '{tmp_path / 'my run' / 'report.html'}'" in out
    assert (tmp_path / "my run" / "report.html").exists()
    assert "--schedule cosine" in err


def test_a_studys_next_command_can_be_pasted(shell, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, out, _ = shell("ablate", shapes, *QUICK, "--epochs=1", "--model=sprint16", "--tricks=flip", "--seeds=2")
    assert shell(*shlex.split(out.splitlines()[-1])[2:])[0] == 0


@pytest.mark.parametrize("command", ["train RUN", "check RUN", "eval DATA RUN", "export RUN --data RUN"])
def test_a_run_is_not_taken_for_data(shell, trained, shapes, command):
    status, _, err = shell(*({"RUN": trained.path, "DATA": shapes}.get(word, word) for word in command.split()))
    assert status == 2
    assert "is a trained model, where the data belongs" in err


def test_a_mistyped_run_gets_a_suggestion(shell, trained):
    assert f"Did you mean {trained.path}?" in shell("export", f"{trained.path}n")[2]


def test_a_mistyped_unfinished_run_gets_a_suggestion(shell):
    stored = Path(__file__).parents[1] / "stored/1"
    assert f"Did you mean {stored / 'unfinished'}?" in shell("resume", stored / "unfinishd")[2]


def test_boxes_are_not_called_unlabelled_for_a_classifier(shell, trained, tmp_path):
    make_boxes(tmp_path / "boxes", {"train": 4, "valid": 2})
    for command in (["eval", trained.path], ["train", "--recipe", trained.path]):
        assert "is data for --task detect" in shell(*command, tmp_path / "boxes")[2]


def test_evaluate_is_eval():
    assert parse(["evaluate", "run", "photos"]) == parse(["eval", "run", "photos"])


def test_options_may_stand_between_paths():
    assert parse(["predict", "run", "a.jpg", "--json", "b.jpg"])[1]["images"] == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize("command", ["check", "train", "ablate", "resume", "eval", "predict", "export", "cache"])
def test_the_examples_in_the_help_are_valid(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        parse(["help", command])
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    assert {parse(example.split()[1:])[0] for example in examples} == {command}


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
        ("train two --learning-rate 0.1", "Did you mean --lr?"),
        ("train two --label_smoothing=0.1", "Did you mean --label-smoothing?"),
        ("train two --no-pretrain", "Did you mean --no-pretrained"),
        ("train two -o run", "Did you mean --out?"),
        ("train two --flip false", "Write --flip or --no-flip"),
        ("train --ema True two", "Write --ema or --no-ema"),
        ("train --data two", "by its place, as in `trickbag train DATA"),
        ("train two one", "one is one argument too many for `trickbag train DATA"),
        ("--json train two", "command comes first"),
        ("train ~no-such-user/two", "unknown user"),
        ("train two --out ~no-such-user", "unknown user"),
        ("train two --recipe ~no-such-user", "unknown user"),
        ("train two --teacher ~no-such-user", "--teacher must be"),
        ("train two --recipe one", "not a TOML file, a run"),
        ("train two --out one/red/0.png/run", "Cannot use one/red/0.png"),
        ("predict two/red/0.png two", "Give first what `trickbag train`"),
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


def test_a_name_keeps_to_its_column_in_any_encoding(train, tmp_path, monkeypatch):
    data = make_classes(tmp_path / "data", {"猫\tcat": 5, "犬\tdog": 5})
    run = train(data)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert main(["predict", str(run.path), str(data)]) == 0
    assert [line.count(b"\t") for line in written.getvalue().splitlines()] == [2] * 10
    assert rb"\u732b\tcat" in written.getvalue()


def test_a_reader_that_has_gone_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "trickbag", "cache"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_broken_connection_during_the_work_is_an_error(shell, monkeypatch):
    monkeypatch.setattr("trickbag.api.check", Mock(side_effect=BrokenPipeError(32, "Broken pipe")))
    assert shell("check", "photos")[0] == 2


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
    monkeypatch.setattr("trickbag.api.check", lambda data, **_: os.write(1, b"[Gloo] connected") and {"images": 1})
    assert shell("check", "photos", "--json") == (0, '{"images": 1}\n', "[Gloo] connected")
