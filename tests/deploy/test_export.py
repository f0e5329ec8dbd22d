import copy
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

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
from trickbag.deploy import int8, run_data
from trickbag.deploy.conversion import to_onnx
from trickbag.deploy.equalize import equalize
from trickbag.deploy.gptq import round_weights
from trickbag.deploy.inspection import measure_extremes
from trickbag.inference.onnx import OnnxModel, feed
from trickbag.inference.run import Run
from trickbag.tasks.classification.outputs import Labels, scores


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
        expected = trained.model((images - 0.5) / 0.5) / trained.metadata.temperature
        assert session.run(None, {"images": images.numpy()})[0] == pytest.approx(expected.detach().numpy(), abs=1e-3)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["trickbag"])
    assert (metadata["classes"], metadata["resize"], metadata["form"]) == (["blue", "green", "red"], "squash", "fused")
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
    assert tempfile.gettempdir().encode() not in (tmp_path / "small.onnx").read_bytes()


def graph_with_weights(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(from_array(values.astype("f"), name) for name, values in weights.items())
    for node in model.graph.node:
        node.name = f"makes_{node.output[0]}"
    return model


def outputs_of(model, views):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed(views))[0]


@pytest.mark.parametrize("head", ["Gemm", "MatMul", "Conv"])
def test_int8_neither_ties_close_logits_nor_clips_those_of_a_brighter_image(head):
    weight = np.ones((3, 1000)) * np.linspace(1, 2, 1000)
    steps = "maps = Conv(maps_in, weight) logits = Flatten(maps)"
    steps = steps if head == "Conv" else f"features = Flatten(maps_in) logits = {head}(features, weight)"
    text = f"net (float[N, 3, 1, 1] images) => (float[N, 1000] logits) {{ maps_in = Conv(images, same) {steps} }}"
    own = weight.T[..., None, None] if head == "Conv" else weight
    model = graph_with_weights(text, same=np.eye(3)[..., None, None], weight=own)
    one_channel_lit = np.eye(3, dtype=np.uint8).reshape(3, 1, 1, 3) * 255
    attempt, _ = next(int8.int8_attempts(model, lambda _: one_channel_lit))
    (logits,) = outputs_of(attempt, np.full((1, 1, 1, 3), 255, np.uint8))
    assert logits == pytest.approx(weight.sum(0), rel=1e-4)


def test_a_conv_that_feeds_a_layer_norm_stays_in_float():
    text = """block (float[N, 3, 2, 2] images) => (float[N, 2, 2, 5] logits) {
        maps = Conv(images, kernel)
        pixels = Transpose<perm = [0, 2, 3, 1]>(maps)
        normal = LayerNormalization(pixels, gain)
        logits = MatMul(normal, matrix)
    }"""
    rng = np.random.default_rng(0)
    model = graph_with_weights(text, kernel=rng.random((4, 3, 1, 1)), gain=np.ones(4), matrix=rng.random((4, 5)))
    attempt, _ = next(int8.int8_attempts(model, lambda _: rng.integers(256, size=(4, 2, 2, 3), dtype=np.uint8)))
    types = {tuple(tensor.dims): to_array(tensor).dtype for tensor in attempt.graph.initializer}
    assert (types[4, 3, 1, 1], types[4, 5]) == (np.float32, np.int8)


def test_a_layer_kept_in_float_has_its_exact_weights():
    text = """net (float[N, 3, 4, 4] images) => (float[N, 4, 4, 2] logits) {
        a = Conv(images, first)
        b = Sin(a)
        c = Conv(b, second)
        logits = MatMul(c, head)
    }"""
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(5, 3, 1, 1)), rng.normal(size=(4, 5, 1, 1))
    model = graph_with_weights(text, first=first, second=second, head=np.eye(4, 2))
    views, exact = rng.integers(256, size=(8, 4, 4, 3), dtype=np.uint8), copy.deepcopy(model.graph.initializer)
    attempts = list(int8.int8_attempts(model, lambda _: views))
    assert [float_layers for _, float_layers in attempts] == [0, 0, 1]
    (kept,) = (t for t in attempts[-1][0].graph.initializer if len(t.dims) == 4 and t.data_type == t.FLOAT)
    assert any(np.array_equal(to_array(kept), to_array(tensor)) for tensor in exact)


def with_changed_weights(run, folder, change):
    shutil.copytree(run.path, folder)
    state = weights(run)
    change(state)
    save_file(state, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def fragile_and_its_graph(trained, tmp_path_factory):
    """The same function in float, but one stem channel is so large that int8 rounds the others to zero."""

    def change(state):
        state["conv1.1.bias"][0] += 1e4
        state["conv1.3.weight"][:, 0] = 0

    folder = with_changed_weights(trained, tmp_path_factory.mktemp("fragile") / "run", change)
    return folder, export_module.to_onnx(trickbag.load(folder))


@pytest.fixture
def fragile(fragile_and_its_graph, monkeypatch):
    """Skips the slow conversion."""
    folder, graph = fragile_and_its_graph
    monkeypatch.setattr(export_module, "to_onnx", lambda _: copy.deepcopy(graph))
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
    text = f"""chain (float[N, 3, 5, 5] images) => (float[N, 4, 3, 3] logits) {{
        a = Conv(images, first)
        b = Relu(a)
        logits = Conv<group = {groups}>(b, second)
    }}"""
    model = graph_with_weights(text, first=first, second=second)
    views = rng.integers(256, size=(6, 5, 5, 3), dtype=np.uint8)
    before, extremes = outputs_of(model, views), measure_extremes(model, ["a", "b"], views)
    equalize(model.graph, extremes)
    for name, measured in measure_extremes(model, ["a", "b"], views).items():
        assert extremes[name] == pytest.approx(measured, rel=1e-5)
    assert outputs_of(model, views) == pytest.approx(before, rel=1e-5)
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


@pytest.fixture
def forwarded(monkeypatch):
    """How many images the run and each written file are given."""
    counts = {}

    def counting(forward):
        def counted(model, views):
            counts[model] = counts.get(model, 0) + len(views)
            return forward(model, views)

        return counted

    for kind in (Run, OnnxModel):
        monkeypatch.setattr(kind, "forward", counting(kind.forward))
    return counts


@pytest.fixture
def converted(exported, monkeypatch):
    """Skips the slow conversion of `trained`."""
    monkeypatch.setattr(export_module, "to_onnx", lambda _: onnx.load(exported["path"]))


@pytest.mark.usefixtures("converted")
@pytest.mark.parametrize("change", ["nothing", "weights", "picture"])
def test_the_run_is_scored_again_only_if_it_or_its_images_changed(
    trained, shapes, tmp_path, forwarded, change, monkeypatch
):
    folder, data, expected = trained.path, shutil.copytree(shapes, tmp_path / "data"), 100
    if change == "weights":
        folder = with_changed_weights(trained, tmp_path / "run", lambda state: state["fc.bias"][0].add_(1e3))
        expected = 100 / 3
    elif change == "picture":
        shutil.copy(min((data / "train/red").iterdir()), min((data / "val/blue").iterdir()))
        expected = 100 * 17 / 18
    monkeypatch.setattr(export_module, "to_onnx", to_onnx if change == "weights" else export_module.to_onnx)
    monkeypatch.setattr(export_module, "COMPARED_IMAGES", 4)
    monkeypatch.setattr(run_data, "COMPARED_IMAGES", 4)
    result = trickbag.export(folder, out=tmp_path / "model.onnx", data=data)
    assert result["top1_source"] == pytest.approx(expected)
    assert sum(count for model, count in forwarded.items() if isinstance(model, Run)) == (
        4 if change == "nothing" else 18
    )


def test_a_sample_of_a_large_set_shows_a_collapse_and_the_whole_set_scores_the_file(fragile, forwarded, monkeypatch):
    monkeypatch.setattr(int8, "equalize", lambda *_: None)
    monkeypatch.setattr(export_module, "_SCREENING_IMAGES", 3)
    assert trickbag.export(fragile, int8=True)["images"] == 18
    first, *_, last = (count for model, count in forwarded.items() if isinstance(model, OnnxModel))
    assert (first, last) == (3, 3 + 18)


@pytest.mark.usefixtures("converted")
def test_a_float_file_that_differs_from_the_run_is_refused(trained, tmp_path):
    folder = with_changed_weights(trained, tmp_path / "run", lambda state: state["fc.bias"][0].add_(1))
    with pytest.raises(InputError, match="does not reproduce"):
        trickbag.export(folder, out=tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.usefixtures("converted")
@pytest.mark.parametrize("options", [[], ["--int8"]])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("out", ["earlier.onnx", "new/folder/model.onnx"])
def test_an_interrupted_export_changes_nothing(shell, trained, exported, tmp_path, monkeypatch, options, number, out):
    earlier = Path(shutil.copy(exported["path"], tmp_path / "earlier.onnx"))
    monkeypatch.setattr(OnnxModel, "forward", lambda *_: signal.raise_signal(number))
    assert shell("export", trained.path, "--out", tmp_path / out, *options)[0] == 128 + number
    assert list(tmp_path.iterdir()) == [earlier]
    assert earlier.read_bytes() == Path(exported["path"]).read_bytes()


def test_a_network_too_large_for_one_file_is_refused_at_once(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 1000)
    with pytest.raises(InputError, match="one ONNX file holds 2 GB"):
        trickbag.export(trained, out=tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("labels", "before", "after", "fault"),
    [
        ("a" * 50 + "b" * 50, "b" * 5 + "a" * 45 + "b" * 50, "a" * 45 + "b" * 55, "10.0% of the answers change"),
        ("a" * 497 + "bbb", "a" * 497 + "bbb", "a" * 500, "balanced_accuracy falls from 100.00% to 50.00%"),
        ("a" * 100 + "b" * 100, "a" * 100 + "b" * 100, "a" * 99 + "b" * 101, None),
    ],
    ids=["errors cancel", "a rare class is lost", "one near tie"],
)
def test_int8_must_keep_the_answers_and_not_just_the_score(labels, before, after, fault):
    def scored(text):
        truth, answers = (np.array([*map("ab".index, each)]) for each in (labels, text))
        return run_data.Scored(scores(np.eye(2)[answers], truth), None, list(answers[:, None]))

    assert export_module._shortfall(scored(after), scored(before), Labels, 1) == fault


def test_the_file_gives_no_picture_away_and_its_run_stands_in(exported, trained, shapes, tmp_path, monkeypatch, shell):
    content = Path(exported["path"]).read_bytes()
    assert exported["agreement"] == 100
    assert trained.seen.trained.pack()[:16].encode() not in content
    assert not any(fingerprint in content for fingerprint in trained.seen.trained)
    monkeypatch.setenv("TRICKBAG_CACHE", str(tmp_path / "another machine"))
    assert trickbag.evaluate(exported["path"], shapes, split="all")["trained_on"] is None
    assert "cannot tell which" in shell("eval", exported["path"], shapes)[1]
    beside_its_run = shutil.copy(exported["path"], shutil.copytree(trained.path, tmp_path / "run"))
    assert trickbag.evaluate(beside_its_run, shapes, split="all")["trained_on"] == 48


def test_a_damaged_file_is_refused_and_an_edited_one_is_not(exported, tmp_path):
    content = bytearray(Path(exported["path"]).read_bytes())
    kernel = max(onnx.load(exported["path"]).graph.initializer, key=lambda tensor: len(tensor.raw_data))
    content[content.index(kernel.raw_data) + 100] ^= 1
    (tmp_path / "damaged.onnx").write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        trickbag.load(tmp_path / "damaged.onnx")
    model = onnx.load(exported["path"])
    model.doc_string = "Ours."
    onnx.save(model, tmp_path / "edited.onnx")
    assert trickbag.load(tmp_path / "edited.onnx").classes == ["blue", "green", "red"]


@pytest.mark.usefixtures("converted")
def test_nothing_is_on_disk_until_the_checks_are_done(trained, tmp_path, monkeypatch):
    ours, theirs = tmp_path / ".model.onnx.77.partial", tmp_path / ".film.mp4.77.partial"
    listings, forward = [], OnnxModel.forward
    monkeypatch.setattr(OnnxModel, "forward", lambda *given: listings.extend(tmp_path.iterdir()) or forward(*given))
    trickbag.export(trained, out=tmp_path / "new/model.onnx")
    assert not listings
    ours.touch()
    theirs.touch()
    trickbag.export(trained, out=tmp_path / "model.onnx")
    assert (ours.exists(), theirs.exists()) == (False, True)


def test_the_file_is_not_written_among_the_data(trained, shapes):
    with pytest.raises(InputError, match="never written to"):
        trickbag.export(trained, out=shapes / "val/model.onnx")


def test_a_word_is_not_taken_for_true(trained):
    with pytest.raises(InputError, match="True or False"):
        trickbag.export(trained, int8="no")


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
