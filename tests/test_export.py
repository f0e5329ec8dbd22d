import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.numpy_helper import from_array, to_array
from pictures import make_classes, weights
from safetensors.torch import save_file

import trickbag
from trickbag import InputError
from trickbag.deploy import export as export_module
from trickbag.deploy import int8
from trickbag.deploy.equalize import equalize
from trickbag.deploy.rounding import round_weights
from trickbag.deploy.runtime import feed


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return trickbag.export(trained.path, out=tmp_path_factory.mktemp("export") / "model.onnx")


def assert_same_answers(run, path, images):
    for ours, its in zip(run.predict(images), trickbag.load(path).predict(images), strict=True):
        assert its["probabilities"] == pytest.approx(ours["probabilities"], abs=1e-4)


def test_the_file_is_scored_and_gives_the_runs_answers(exported, trained, shapes):
    assert exported["top1"] == exported["top1_source"] == trained.metrics["top1"]
    wide = np.random.default_rng(0).integers(256, size=(100, 300, 3), dtype=np.uint8)
    assert_same_answers(trained, exported["path"], [wide, shapes / "val"])
    result = trickbag.evaluate(exported["path"], shapes, split="all")
    assert (result["images"], result["trained_on"]) == (66, 48)


def test_the_file_stands_alone_with_a_free_batch_axis_and_no_local_paths(exported, trained, tmp_path):
    alone = shutil.copy(exported["path"], tmp_path)
    session = onnxruntime.InferenceSession(alone)
    for count in (1, 3):
        images = torch.rand(count, 3, 16, 16)
        expected = trained.model((images - 0.5) / 0.5) / trained.card.temperature
        assert session.run(None, {"images": images.numpy()})[0] == pytest.approx(expected.detach().numpy(), abs=1e-3)
    card = json.loads(session.get_modelmeta().custom_metadata_map["trickbag"])
    assert (card["classes"], card["resize"], card["form"]) == (["blue", "green", "red"], "squash", "fused")
    content = (tmp_path / "model.onnx").read_bytes()
    assert not [text for text in ("site-packages", ".py", str(tmp_path.parent)) if text.encode() in content]


@pytest.mark.parametrize("command", ["predict", "eval"])
def test_using_the_file_imports_no_torch(exported, shapes, command):
    program = "import sys; from trickbag.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, command, exported["path"], shapes], check=True, capture_output=True)


@pytest.mark.parametrize(("size", "reparam"), [(33, "acnet"), (100, "none"), (240, "none")])
def test_resnet_d_exports_at_odd_sizes_with_its_branches_merged(train, tmp_path, size, reparam):
    data = make_classes(tmp_path / "data", {"blue": 3, "red": 3})
    run = train(data, model="resnet10t", size=size, reparam=reparam, small_stem=False, zero_gamma=False)
    path = trickbag.export(run)["path"]
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert (kinds.count("Conv"), kinds.count("BatchNormalization")) == (3 + 8 + 3, 0)
    assert_same_answers(run, path, data)


def test_int8_is_small_scored_and_cannot_saturate(trained, exported, shapes, tmp_path):
    result = trickbag.export(trained, out=tmp_path / "small.onnx", int8=True)
    assert result["top1"] == trickbag.evaluate(result["path"], shapes)["top1"] == 100
    assert (result["float_layers"], result["bytes"] < 0.4 * exported["bytes"]) == (0, True)
    kernels = [to_array(t) for t in onnx.load(result["path"]).graph.initializer if len(t.dims) == 4 and t.dims[0] > 1]
    assert {kernel.dtype for kernel in kernels} == {np.dtype("int8")}
    assert 2 * 255 * max(np.abs(kernel.astype(int)).max() for kernel in kernels) < 2**15
    assert list(tmp_path.iterdir()) == [tmp_path / "small.onnx"]


@pytest.fixture
def fragile(trained, tmp_path):
    """The same function in float, but one stem channel is so large that int8 rounds the others to zero."""
    folder, state = shutil.copytree(trained.path, tmp_path / "fragile"), weights(trained)
    state["conv1.1.bias"][0] += 1e4
    state["conv1.3.weight"][:, 0] = 0
    save_file(state, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("equalized", [True, False])
def test_a_collapse_in_int8_is_repaired(fragile, monkeypatch, equalized):
    if not equalized:
        monkeypatch.setattr(int8, "equalize", lambda *_: None)
    result = trickbag.export(fragile, int8=True)
    assert result["top1"] >= result["top1_source"] - 1 > 60
    assert result["float_layers"] in ([0] if equalized else [1, 2, 4])


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_equalising_keeps_the_function_and_evens_out_a_quiet_channel(groups):
    rng = np.random.default_rng(0)
    first, second = rng.uniform(0.5, 1, (4, 3, 1, 1)), rng.uniform(0.5, 1, (4, 4 // groups, 3, 3))
    first[0] /= 100
    second[: 4 // groups, 0] *= 100
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        chain (float[N, 3, 5, 5] images) => (float[N, 4, 3, 3] logits) {{
            a = Conv(images, first)
            b = Relu(a)
            logits = Conv<group = {groups}>(b, second)
        }}""")
    model.graph.initializer.extend(from_array(w.astype("f"), n) for n, w in {"first": first, "second": second}.items())
    views = rng.integers(256, size=(6, 5, 5, 3), dtype=np.uint8)

    def outputs():
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed(views))[0]

    before = outputs()
    equalize(model, views)
    assert outputs() == pytest.approx(before, rel=1e-5)
    assert [np.ptp(np.log(to_array(kernel))) < np.log(4) for kernel in model.graph.initializer] == [True, True]


def test_careful_rounding_stays_on_the_grid_and_beats_plain_rounding_on_related_inputs():
    torch.manual_seed(0)
    inputs, weight = torch.randn(2000, 10) @ torch.randn(10, 200) + 0.1 * torch.randn(2000, 200), torch.randn(8, 200)
    weight[:, 150] = 32  # One level is 0.5.
    rounded = round_weights(weight, inputs.T @ inputs)
    assert torch.equal(rounded, (rounded * 2).round() / 2)
    assert rounded.abs().amax(1).tolist() == [32] * 8
    careful, plain = ((inputs @ (found - weight).T).norm() for found in (rounded, (weight * 2).round() / 2))
    assert careful < plain / 2


def test_a_collapse_beyond_repair_writes_nothing(fragile, monkeypatch):
    monkeypatch.setattr(int8, "equalize", lambda *_: None)
    attempts = export_module.int8_attempts
    monkeypatch.setattr(export_module, "int8_attempts", lambda *arguments: [next(attempts(*arguments))])
    before = set(fragile.iterdir())
    with pytest.raises(InputError, match="nothing was written"):
        trickbag.export(fragile, int8=True)
    assert set(fragile.iterdir()) == before


def test_moved_data_is_asked_for(train, tmp_path):
    run = train(make_classes(tmp_path / "here", {"blue": 5, "red": 5}))
    moved = (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(InputError, match="--data"):
        trickbag.export(run)
    assert trickbag.export(run, data=moved)["images"] == 2


def test_a_strangers_file_is_not_overwritten(trained, tmp_path):
    (tmp_path / "theirs.onnx").write_text("theirs")
    with pytest.raises(InputError, match="not an earlier export"):
        trickbag.export(trained, out=tmp_path / "theirs.onnx")
    assert (tmp_path / "theirs.onnx").read_text() == "theirs"


@pytest.mark.parametrize("option", ["model", "weights", "teacher"])
def test_a_fused_file_cannot_start_a_run(train, exported, option):
    with pytest.raises(InputError, match=r"model\.safetensors has the trainable weights"):
        train(**{option: exported["path"]})


def test_predict_fuses_only_a_job_that_repays_it(train, shapes):
    run = train(reparam="repvgg")
    unfused = run.predict(shapes)
    assert run._fused is None
    run.prepare_for(10**8)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in run._fused.modules())
    assert [row["probability"] for row in run.predict(shapes)] == pytest.approx(
        [row["probability"] for row in unfused], abs=1e-4
    )
