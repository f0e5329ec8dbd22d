"""One study, from its questions to its folder."""

import time
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from ..console import duration, note
from ..data.index import Index
from ..deadline import Deadline
from ..distributed import World
from ..errors import InputError
from ..recipe import Recipe, Request
from ..recipe.options import spell
from ..report.spreadsheet import write_csv
from ..report.study import write_study_page
from ..runs.folder import STUDY, save_recipe, write_versioned
from ..tasks import outputs_class
from ..training.setup import DatasetCache
from .arms import Arm, ArmFactory
from .design import MAX_CONFIRMATIONS, Design, make_design
from .findings import Winners, effects, what_differs, winners
from .questions import Questions
from .runner import Purpose, Runner
from .statistics import CONFIDENCE

DESIGN, BEST, TABLE, PAGE = "design.json", "best.toml", "effects.csv", "report.html"
_MIN_SEEDS = 2
_FRESH_SEEDS_FROM = 1000  # Past any that more --seeds could add.


def run_study(
    request: Request, questions: Questions, index: Index, folder: Path, started: float, world: World
) -> dict[str, Any]:
    datasets, deadline = DatasetCache(index), Deadline(started, request.time) if request.time else None

    def read_design() -> Design:
        if not (folder / DESIGN).exists():
            make_design(request, questions, datasets, deadline, world.size).write(folder / DESIGN)
        return Design.read(folder / DESIGN)

    design = world.on_main(read_design)
    if not all(world.all_gather((folder / DESIGN).exists())):
        raise InputError(f"The ranks take their runs from {folder}. Give an --out that every machine shares.")
    runner = Runner(folder, datasets, design.data, request.options)
    if not design.near_copies:  # Release 0.1.0 began it, and its results show whether that saw any groups.
        datasets.near_copies = False
        if runner.count() and not any(result.groups for result in runner.all_results()):
            datasets.index = replace(index, samples=[replace(each, group=None) for each in index.samples])
    factory = ArmFactory(datasets, request, design.base, design.data)
    return Study(design, questions, runner, factory, started, world).run()


class Study:
    def __init__(
        self, design: Design, questions: Questions, runner: Runner, factory: ArmFactory, started: float, world: World
    ) -> None:
        self.design, self.questions, self.runner, self.factory, self.world = design, questions, runner, factory, world
        self.folder, self.deadline = runner.folder, Deadline(started, budget) if (budget := factory.user.time) else None
        self.base = Arm(design.base, {}, 0, 0)
        # A study that is run again never drops seeds that it has.
        every = (design.base["seed"] + number for number in range(_FRESH_SEEDS_FROM))
        self.seeds = [*islice(every, questions.seeds), *takewhile(self._is_complete, every)]
        self.started = started
        self.seconds_before = sum(result.seconds for result in self.runner.all_results()) / world.size
        self.expected = self.spent = 0.0  # Of this rank's runs so far.

    def run(self) -> dict[str, Any]:
        design, world = self.design, self.world
        world.barrier()  # No rank may finish a run while another still counts the earlier ones.
        self._announce()
        for teacher in design.teachers.values():
            self._run(teacher, self.seeds[0], "The teacher", "teacher")
        world.barrier()
        a_round = sum(arm.seconds for arm in design.arms.values())
        for number, seed in enumerate(self.seeds):
            # One confirmation must still fit after the round.
            if number >= _MIN_SEEDS and not self._has_time_for(a_round / world.size + a_round / len(design.arms)):
                break
            for arm in design.arms.values():
                self._run(arm, seed, " ".join(what_differs(arm, self.base)) or "The base", "comparison")
        world.barrier()
        seeds, found, won = world.on_main(self._conclude)
        fresh = [self.seeds[0] + _FRESH_SEEDS_FROM + n for n in range(min(len(self.seeds), MAX_CONFIRMATIONS))]
        best = won.together
        confirmed = self._confirm(best, fresh)
        if design.sign * (confirmed["score"] - won.score_to_beat) < 0 and best.key != won.largest.key:
            note("The gains do not add up: keeping only the largest.")
            best = won.largest
            confirmed = self._confirm(best, fresh)
        return world.on_main(lambda: self._publish(self._summary(seeds, found, confirmed), best))

    def _announce(self) -> None:
        design, seeds = self.design, len(self.seeds)
        for skipped in design.skipped:
            note(f"Left out {skipped['name']}: {skipped['reason']}")
        for text in design.notes:
            note(text)
        done = [arm.seconds for arm in design.arms.values() for seed in self.seeds if self.runner.is_done(arm, seed)]
        left = (design.seconds(seeds) - sum(done)) / self.world.size
        teachers = f", {len(design.teachers)} to train teachers" if design.teachers else ""
        epochs = "1 epoch" if design.base["epochs"] == 1 else f"{design.base['epochs']:g} epochs"
        arms = "1 arm" if len(design.arms) == 1 else f"{len(design.arms)} arms"
        note(
            f"Study: {design.runs(seeds)} runs of {epochs} ({arms} on "
            f"{seeds} seeds{teachers}, {min(seeds, MAX_CONFIRMATIONS)} to confirm the best)"
            f"{f', {len(done)} of them done' if done else ''}. Expect about {duration(left)}."
        )

    def _run(self, arm: Arm, seed: int, title: str, purpose: Purpose) -> None:
        saved_before = self.runner.datasets.features.seconds_saved
        if result := self.runner.run(arm, seed, purpose):
            has_shared_features = self.runner.datasets.features.seconds_saved > saved_before
            self.expected += arm.seconds + (0 if has_shared_features else arm.feature_seconds)
            self.spent += result.seconds
            outcome = f"{result.score(self.design.metric):.2f}%" if result.metrics else "diverged"
            done = self.runner.count()
            planned = max(done, self.design.runs(len(self.seeds)))
            note(f"Run {done} of {planned}. {title}, seed {seed}: {outcome} in {duration(result.seconds)}")

    def _has_time_for(self, expected: float) -> bool:
        """Seeds that are added to a study later are not held to its first budget."""
        if not self.deadline or len(self.seeds) != self.design.seeds:
            return True
        slowdown = self.spent / self.expected if self.expected else 1
        return expected * slowdown < self.deadline.left() - self.seconds_before

    def _is_complete(self, seed: int) -> bool:
        return all(self.runner.is_done(arm, seed) for arm in self.design.arms.values())

    def _conclude(self) -> tuple[int, list[dict[str, Any]], Winners]:
        """How many seeds all arms have run on, each comparison's effect, and the best arms."""
        seeds = list(filter(self._is_complete, self.seeds))
        if len(seeds) < len(self.seeds):
            note(f"The time allowed only {len(seeds)} of the {len(self.seeds)} seeds.")
        results = {key: self.runner.results(arm, seeds) for key, arm in self.design.arms.items()}
        found = effects(self.design, results)
        return len(seeds), found, winners(self.design, results, found, self.factory)

    def _confirm(self, arm: Arm, seeds: list[int]) -> dict[str, Any]:
        for seed in seeds:
            if seed == seeds[0] or self._has_time_for(arm.seconds):
                self._run(arm, seed, "The best recipe", "confirmation")
        self.world.barrier()
        return self.world.on_main(lambda: self._confirmed(arm, [s for s in seeds if self.runner.is_done(arm, s)]))

    def _confirmed(self, arm: Arm, seeds: list[int]) -> dict[str, Any]:
        results, metric, test = self.runner.results(arm, seeds), self.design.metric, f"test_{self.design.metric}"
        scores = [result.score(metric) for result in results]
        has_test = any(test in (result.metrics or ()) for result in results)
        return {
            "changes": what_differs(arm, self.base),
            "seeds": seeds,
            "scores": scores,
            "score": fmean(scores),
            "test_score": fmean(result.score(test) for result in results) if has_test else None,
        }

    def _summary(self, seeds: int, found: list[dict[str, Any]], best: dict[str, Any]) -> dict[str, Any]:
        design, cramped, images, step_seconds = self.design, 0, 0, 0.0
        for result in self.runner.all_results():
            cramped += bool(result.accumulate)
            step_seconds += result.step_seconds
            images = result.metrics["images"] if result.metrics else images
        memory = [f"For lack of memory, {cramped} runs used more accumulation."] if cramped else []
        return {
            "data": self.runner.datasets.index.name,
            "metric": design.metric,
            "ladder": self.questions.ladder,
            "seeds": seeds,
            "images": images,
            "runs": self.runner.count(),
            "confidence": round(100 * CONFIDENCE),
            "base": {"options": _options(design.base)},
            "effects": found,
            "skipped": design.skipped,
            "notes": design.notes + memory,
            "best": best,
            "step_seconds": round(step_seconds, 2),
            "seconds": round(self.seconds_before + time.monotonic() - self.started, 2),
        }

    def _publish(self, study: dict[str, Any], best: Arm) -> dict[str, Any]:
        folder = self.folder
        self.runner.tidy()
        save_recipe(folder / BEST, Recipe.restore(self.runner.recipe(best)))
        rows = ({key: cell for key, cell in row.items() if not key.startswith("scores_")} for row in study["effects"])
        write_csv(folder / TABLE, rows)
        write_study_page(folder / PAGE, study, outputs_class(self.design.base["task"]).metric_title)
        write_versioned(folder / STUDY, study)
        return study | {"path": str(folder), "recipe": str(folder / BEST), "report": str(folder / PAGE)}


def _options(values: dict[str, Any]) -> list[str]:
    """Those that are not plain, with the few that always matter; a local run by its folder's name alone."""
    plain, always = vars(Recipe()), ("model", "size", "epochs", "batch_size", "optimizer", "lr", "schedule")
    shown = {name: value for name, value in values.items() if name in always or value != plain[name]}
    return [spell(name, Path(value).name if isinstance(value, str) else value) for name, value in shown.items()]
