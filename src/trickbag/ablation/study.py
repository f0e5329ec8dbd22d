"""One study, from its questions to its folder."""

import time
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from ..console import duration, note
from ..data.index import Index
from ..deadline import Deadline
from ..errors import InputError
from ..formats import VERSION
from ..recipe import OPTIONS, Choices, Recipe, write_recipe
from ..recipe.options import spell
from ..report import write_csv, write_study_page
from ..runs.folder import STUDY, replacing, write_json
from ..team import Team
from .arms import Arm, Workshop
from .design import MOST_CONFIRMATIONS, Design, make_design
from .findings import best_arms, effects, what_differs
from .questions import Questions
from .runner import Result, Runner
from .statistics import CONFIDENCE

DESIGN, BEST, TABLE, PAGE = "design.json", "best.toml", "effects.csv", "report.html"
_FRESH_SEEDS_FROM = 1000  # Past any that more --seeds could add.


class Study:
    def __init__(
        self, choices: Choices, questions: Questions, index: Index, folder: Path, started: float, team: Team
    ) -> None:
        self.questions, self.index, self.folder, self.started, self.team = questions, index, folder, started, team
        self.deadline = Deadline(started, choices["time"]) if choices["time"] else None
        self.design = design = team.from_leader(lambda: self._design(choices))
        if not all(team.gather((folder / DESIGN).exists())):
            raise InputError(f"The ranks take their runs from {folder}. Give an --out that every machine shares.")
        self.base = Arm(design.base, {}, 0, 0)
        self.workshop = Workshop(index, choices.preset_name, choices.given, design.base)
        self.workshop.data = design.data
        self.runner = Runner(folder, index, self.workshop, choices.options)
        # A study that is run again never drops seeds that it has.
        every = (design.base["seed"] + number for number in range(_FRESH_SEEDS_FROM))
        self.seeds = [*islice(every, questions.seeds), *takewhile(self._is_complete, every)]
        self.earlier = self._results(self.seeds)
        self.seconds_before = sum(run.seconds for runs in self.earlier.values() for run in runs if run) / team.size
        self.expected = self.spent = 0.0  # Of this rank's runs so far.

    def run(self) -> dict[str, Any]:
        design, team = self.design, self.team
        self._announce()
        for teacher in design.teachers.values():
            self._run(teacher, self.seeds[0], "The teacher", as_teacher=True)
        team.gather(None)
        a_round = sum(arm.seconds for arm in design.arms.values())
        for number, seed in enumerate(self.seeds):
            if number >= 2 and not self._has_time_for(a_round / team.size + a_round / len(design.arms)):
                break
            for arm in design.arms.values():
                self._run(arm, seed, " ".join(what_differs(arm, self.base)) or "The base")
        team.gather(None)
        seeds, found, (best, alone, to_beat) = team.from_leader(self._conclude)
        fresh = [self.seeds[0] + _FRESH_SEEDS_FROM + n for n in range(min(len(self.seeds), MOST_CONFIRMATIONS))]
        if self._confirm(best, fresh) < to_beat and best.key != alone.key:
            note("The gains do not add up: keeping only the largest.")
            self._confirm(best := alone, fresh)
        return team.from_leader(lambda: self._publish(seeds, found, best, fresh))

    def _confirm(self, arm: Arm, seeds: list[int]) -> float:
        for seed in seeds:
            if seed == seeds[0] or self._has_time_for(arm.seconds):
                self._run(arm, seed, "The best recipe", final=True)
        self.team.gather(None)
        results = (self.runner.result(arm, seed) for seed in seeds)
        return self.team.from_leader(lambda: fmean(run.score(self.design.metric) for run in results if run))

    def _design(self, choices: Choices) -> Design:
        if not (self.folder / DESIGN).exists():
            make_design(choices, self.questions, self.index, self.deadline, self.team.size).write(self.folder / DESIGN)
        return Design.read(self.folder / DESIGN)

    def _announce(self) -> None:
        design, seeds = self.design, len(self.seeds)
        for skipped in design.skipped:
            note(f"Left out {skipped['name']}: {skipped['reason']}")
        for text in design.notes:
            note(text)
        done = [design.arms[key].seconds for key, runs in self.earlier.items() for run in runs if run]
        left = (design.seconds(seeds) - sum(done)) / self.team.size
        teachers = f", {len(design.teachers)} to train teachers" if design.teachers else ""
        note(
            f"Study: {design.runs(seeds)} runs of {design.base['epochs']:g} epochs ({len(design.arms)} arms on "
            f"{seeds} seeds{teachers}, {min(seeds, MOST_CONFIRMATIONS)} to confirm the best)"
            f"{f', {len(done)} of them done' if done else ''}. Expect about {duration(left)}."
        )

    def _run(self, arm: Arm, seed: int, title: str, **how: bool) -> None:
        if result := self.runner.run(arm, seed, **how):
            self.expected += arm.seconds + arm.feature_seconds * (result.seconds_alone == result.seconds)
            self.spent += result.seconds
            outcome = f"{result.score(self.design.metric):.2f}" if result.metrics else "diverged"
            note(f"{title}, seed {seed}: {outcome} in {duration(result.seconds)}")

    def _has_time_for(self, expected: float) -> bool:
        """Seeds that are added to a study later are not held to its first budget."""
        if not self.deadline or len(self.seeds) != self.design.seeds:
            return True
        slowdown = self.spent / self.expected if self.expected else 1
        return expected * slowdown < self.deadline.left() - self.seconds_before

    def _results(self, seeds: list[int]) -> dict[str, list[Any]]:
        return {key: [self.runner.result(arm, seed) for seed in seeds] for key, arm in self.design.arms.items()}

    def _is_complete(self, seed: int) -> bool:
        return all(self.runner.result(arm, seed) for arm in self.design.arms.values())

    def _conclude(self) -> tuple[list[int], list[dict[str, Any]], tuple[Arm, Arm, float]]:
        seeds = list(filter(self._is_complete, self.seeds))
        if len(seeds) < len(self.seeds):
            note(f"The time allowed only {len(seeds)} of the {len(self.seeds)} seeds.")
        results = self._results(seeds)
        found = effects(self.design, results)
        return seeds, found, best_arms(self.design, results, found, self.workshop)

    def _publish(self, seeds: list[int], found: list[dict[str, Any]], best: Arm, fresh: list[int]) -> dict[str, Any]:
        design, metric = self.design, self.design.metric
        confirmed = {seed: result for seed in fresh if (result := self.runner.result(best, seed))}
        runs: list[Result] = [*confirmed.values(), *(run for arm in self._results(seeds).values() for run in arm)]
        cramped = sum(bool(run.accumulate) for run in runs)
        tests = [run.metrics.get(f"test_{metric}") for run in confirmed.values() if run.metrics]
        study = {
            "data": self.index.name,
            "metric": metric,
            "ladder": self.questions.ladder,
            "seeds": len(seeds),
            "images": next(run.metrics["images"] for run in runs if run.metrics),
            "runs": len(runs) + len(design.teachers),
            "confidence": round(100 * CONFIDENCE),
            "base": {"options": _options(design.base)},
            "effects": found,
            "skipped": design.skipped,
            "notes": design.notes + [f"For lack of memory, {cramped} runs used more accumulation."] * bool(cramped),
            "best": {
                "changes": what_differs(best, self.base),
                "seeds": list(confirmed),
                "scores": [run.score(metric) for run in confirmed.values()],
                "score": fmean(run.score(metric) for run in confirmed.values()),
                "test_score": fmean(tests) if tests and None not in tests else None,  # type: ignore[arg-type]
            },
            "step_seconds": round(sum(run.step_seconds for run in runs), 2),
            "seconds": round(self.seconds_before + time.monotonic() - self.started, 2),
        }
        self.runner.tidy()
        absent: dict[str, Any] = dict.fromkeys(OPTIONS)
        with replacing(self.folder / BEST) as partial:
            write_recipe(Recipe(**absent | self.runner.recipe(best)), partial)
        write_csv(self.folder / TABLE, ({k: v for k, v in row.items() if not k.startswith("scores_")} for row in found))
        write_study_page(self.folder / PAGE, study)
        write_json(self.folder / STUDY, {"format_version": VERSION, **study})
        return study | {"path": str(self.folder), "recipe": str(self.folder / BEST), "report": str(self.folder / PAGE)}


def _options(values: dict[str, Any]) -> list[str]:
    """Those that are not plain, with the few that always matter; a local run by its folder's name alone."""
    plain, always = vars(Recipe()), ("model", "size", "epochs", "batch_size", "optimizer", "lr", "schedule")
    shown = {name: value for name, value in values.items() if name in always or value != plain[name]}
    return [spell(name, Path(value).name if isinstance(value, str) else value) for name, value in shown.items()]
