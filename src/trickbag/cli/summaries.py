"""Each command's result, for people."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from ..audit.wording import describe
from ..console import duration, printable
from ..inference.outputs import Outputs
from ..tasks import TASKS, outputs_class


def summarize(command: str, result: Any, data: str | None = None) -> str:
    study = partial(_ablate, data=data or "DATA")
    writers: dict[str, Any] = {
        "train": _train,
        "resume": study if "effects" in result else _train,
        "ablate": study,
        "check": describe,
        "cache": _cache,
        "eval": _eval,
        "predict": _predict,
        "export": _export,
    }
    lines = writers[command](result)
    return "\n".join(printable(line).replace("\n", r"\n") for line in lines)


def _outputs_behind(document: dict[str, Any]) -> type[Outputs]:
    """A command's result shows its task by its keys."""
    return next(
        outputs for outputs in map(outputs_class, TASKS) if document.keys() & {outputs.metric, outputs.answer_key}
    )


def _score(title: str, result: dict[str, Any], prefix: str = "") -> str:
    scores = {key.removeprefix(prefix): value for key, value in result.items() if key.startswith(prefix)}
    return f"{title}: {_outputs_behind(result).describe_scores(scores)}"


def _train(result: dict[str, Any]) -> list[str]:
    run = shlex.quote(result["run"])
    return [
        _score("Validation", result),
        *([_score("Test", result, "test_")] if "test_images" in result else []),
        f"Saved {run} after {duration(result['seconds'])}.",
        f"Report: {shlex.quote(str(Path(result['run'], 'report.html')))}",
        f"Next: trickbag predict {run} IMAGE_OR_FOLDER",
    ]


def _ablate(result: dict[str, Any], data: str) -> list[str]:
    effects = result["effects"] if result["ladder"] else sorted(result["effects"], key=lambda effect: -effect["delta"])
    width = max(len(effect["name"]) for effect in effects)
    lines = [f"{'':{width}}  change  {result['confidence']}% interval (all)   time  verdict"]
    for effect in effects:
        share = effect["seconds"] / effect["seconds_without"]
        lines.append(
            f"{effect['name']:{width}}  {effect['delta']:+6.2f}  {effect['low']:+7.2f} to {effect['high']:+7.2f}  "
            f"{share:+5.0%}  {effect['verdict']}"
        )
        diverged = f"{effect['diverged']} of its runs diverged." * bool(effect["diverged"])
        remarks = f"{effect['with']} against {effect['without']}.", diverged, effect["to_settle"]
        lines.append(f"    {' '.join(filter(None, remarks))}")
    best = result["best"]
    test = f", and {best['test_score']:.2f}% on the test split" if best["test_score"] is not None else ""
    return [
        *lines,
        f"Best: {' '.join(best['changes']) or 'the base recipe'}. On fresh seeds it scores {best['score']:.2f}%{test}.",
        f"Wrote {shlex.quote(result['report'])} after {duration(result['seconds'])}.",
        f"Next: trickbag train {shlex.quote(data)} --recipe {shlex.quote(result['recipe'])}",
    ]


def _cache(result: dict[str, Any]) -> list[str]:
    from ..data.cache.status import describe_cache

    return describe_cache(result)


def _eval(result: dict[str, Any]) -> list[str]:
    title = {"val": "Validation", "all": "All images"}.get(result["split"], result["split"].title())
    if result["trained_on"] is None:
        return [_score(title, result), "Without its run folder, the file cannot tell which of them it was trained on."]
    warning = ", so the score is too high" if result["trained_on"] else ""
    return [_score(title, result), f"The model was trained on {result['trained_on']:,} of them{warning}."]


def _export(result: dict[str, Any]) -> list[str]:
    path = shlex.quote(result["path"])
    outputs = _outputs_behind(result)
    kept = f", with {result['float_layers']} layers kept in float" if result.get("float_layers") else ""
    return [
        f"Wrote {path} ({result['bytes'] / 1e6:.1f} MB{kept}).",
        f"{outputs.metric_title} on {result['images']:,} validation images: {result[outputs.metric]:.2f}; "
        f"the run has {result[outputs.metric + '_source']:.2f}.",
        f"{result['agreement']:.1f}% of its answers are the run's.",
        f"Next: trickbag predict {path} IMAGE_OR_FOLDER",
    ]


def _predict(result: list[dict[str, Any]]) -> list[str]:
    describe_prediction = _outputs_behind(result[0]).describe_prediction
    rows = ([row["path"], *cells] for row in result for cells in describe_prediction(row))
    return ["\t".join(cell.replace("\t", r"\t") for cell in cells) for cells in rows]
