"""Reading result files of every kind, and sorting them into series over time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from edgeyard.benchmarks import result_files
from edgeyard.benchmarks.gate.verdict import Verdict
from edgeyard.benchmarks.profile.records import Profile
from edgeyard.benchmarks.results import BenchReport, BenchResult, Environment
from edgeyard.benchmarks.scoring.evaluate import Evaluation, ModelScores
from edgeyard.benchmarks.scoring.matching import BundleIdentity, scores_of
from edgeyard.manifest import Record

Item = TypeVar("Item")
# By a score's name, its reference and its data: each run's percentage, and whether it is emulated.
ScoresByChart = dict[tuple[str, str, str], dict[int, tuple[float, bool]]]
_ADVICE = "Give files that `--json` saved from bench, eval, profile or check."


@dataclass(frozen=True)
class LabelledResult:
    environment: Environment
    result: BenchResult
    # Tells it from the other series on the page.
    label: str


class ResultSet:
    """Each list runs from oldest to newest."""

    def __init__(self, paths: Sequence[result_files.PathLike]) -> None:
        kinds = BenchReport, Evaluation, Profile, Verdict
        files: list[Record] = [result_files.read(path, *kinds, advice=_ADVICE) for path in paths]
        self.evaluations = [file for file in files if isinstance(file, Evaluation)]
        dated = [file for file in files if isinstance(file, BenchReport | Profile | Verdict)]
        dated.sort(key=lambda file: file.environment.time)
        self.environments = [file.environment for file in dated]
        self.profiles = [file for file in dated if isinstance(file, Profile)]
        self.verdicts = [file for file in dated if isinstance(file, Verdict)]
        self.runs = _labelled([file for file in dated if isinstance(file, BenchReport)])

    @property
    def run_series(self) -> list[list[LabelledResult]]:
        return _series((run.label, run) for run in self.runs)

    @property
    def verdict_series(self) -> list[list[Verdict]]:
        return _series(
            ((x.baseline.name, x.candidate.name, x.environment.hardware), x) for x in self.verdicts
        )

    @property
    def latest_profiles(self) -> list[Profile]:
        keyed = (
            ((x.bundle, x.model.name, x.target, x.precision, x.threads, x.environment.hardware), x)
            for x in self.profiles
        )
        return [series[-1] for series in _series(keyed)]


def join_scores(
    runs: Sequence[LabelledResult], evaluations: Sequence[Evaluation]
) -> tuple[ScoresByChart, list[str]]:
    """Each run's scores, by its index, and notes on those that could not be matched by id."""
    by_data: dict[tuple[str, str], list[ModelScores]] = defaultdict(list)
    for evaluation in evaluations:
        by_data[evaluation.against, evaluation.data] += evaluation.results
    bundles = [BundleIdentity.of(run.result) for run in runs]
    charts: ScoresByChart = defaultdict(dict)
    notes = []
    for (against, data), rows in by_data.items():
        for index, bundle in enumerate(bundles):
            ours, note = scores_of(bundle, rows, bundles)
            notes += [note] if note else []
            for scored in ours:
                if scored.headline in scored.scores:
                    points = charts[scored.headline, against, data]
                    if index not in points or not scored.emulated:
                        points[index] = 100 * scored.scores[scored.headline], scored.emulated
    return charts, list(dict.fromkeys(notes))


def _series(keyed: Iterable[tuple[object, Item]]) -> list[list[Item]]:
    series = defaultdict(list)
    for key, item in keyed:
        series[key].append(item)
    return list(series.values())


def _labelled(reports: list[BenchReport]) -> list[LabelledResult]:
    """A label is the bundle's name, and whatever else differs among results of that name."""
    rows: list[tuple[Environment, BenchResult, tuple[str, ...]]] = []
    for report in reports:
        machine, seen = report.environment, Counter[tuple[str, ...]]()
        for result in report.results:
            traits: tuple[str, ...] = (
                *(result.bundle, result.model.name, result.target, result.precision),
                *(machine.hardware, machine.power_mode or ""),
                f"{result.threads or 'default'} threads",
                "x".join(map(str, result.frame_size or ())),
            )
            seen[traits] += 1
            rows.append((machine, result, (*traits, f"#{seen[traits]}")))
    namesakes = defaultdict(set)
    for _, result, traits in rows:
        namesakes[result.bundle].add(traits)
    runs = []
    for machine, result, traits in rows:
        columns = zip(traits, *namesakes[result.bundle], strict=True)
        differing = [column[0] for column in columns if len(set(column)) > 1 and column[0]]
        runs.append(LabelledResult(machine, result, ", ".join([result.bundle, *differing])))
    return runs
