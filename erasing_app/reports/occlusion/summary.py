"""The conclusion and the summary table of an occlusion report, shared by the terminal and the page."""

from typing import NamedTuple

from erasing_app.occlusion.bootstrap import IntervalEstimate
from erasing_app.occlusion.results import OcclusionResult

ALL_KEY = "all"
UNSEEN_KEY = "never met"
"""The row key of the unseen occluders in the CSV files."""


class SummaryRow(NamedTuple):
    """One occluder, or one group of occluders.

    Attributes:
        title: The displayed name.
        scores: The score of each model.
        is_seen: Whether each model was trained with the occluder.
        differences: The score of each model after the first, minus that of the first.
    """

    title: str
    scores: list[IntervalEstimate]
    is_seen: list[bool]
    differences: list[IntervalEstimate]


def format_percent(value: float, signed: bool = False) -> str:
    return f"{100 * value:{'+' if signed else '-'}z.1f}"


def format_interval(estimate: IntervalEstimate, signed: bool = False) -> str:
    return f"{format_percent(estimate.low, signed)} to {format_percent(estimate.high, signed)}"


def format_model_label(result: OcclusionResult, model: str) -> str:
    seed_count = result.seed_counts[model]
    return f"{model} ({seed_count} seeds)" if seed_count > 1 else model


def group_occluders_for_summary(result: OcclusionResult) -> dict[str, list[str]]:
    """Return the occluders by CSV row key: each one, then all, then the unseen ones if they are a proper subset."""
    groups = {name: [name] for name in result.occluders} | {ALL_KEY: result.occluders}
    if 0 < len(result.unseen_occluders) < len(result.occluders):
        groups[UNSEEN_KEY] = result.unseen_occluders
    return groups


def create_summary_rows(result: OcclusionResult) -> list[SummaryRow]:
    """Return a row for the clean images, and one for each entry of `group_occluders_for_summary`."""
    baseline, *other_models = result.models

    def create_row(title: str, occluders: list[str], levels: list[float]) -> SummaryRow:
        return SummaryRow(
            title,
            [result.score(model, occluders, levels) for model in result.models],
            [title in result.seen_occluders[model] for model in result.models],
            [result.compute_difference(model, baseline, occluders, levels) for model in other_models],
        )

    rows = [create_row("clean", result.occluders, [0.0])]
    for key, occluders in group_occluders_for_summary(result).items():
        rows.append(create_row("unseen" if key == UNSEEN_KEY else key, occluders, result.levels))
    return rows


def format_evaluation_scope(result: OcclusionResult) -> str:
    """Return the sentences that state the image count and the occlusion levels."""
    unit = "queries" if result.scorer.occlusion_unit == "query" else "images"
    population = f"{result.total_count:,} {result.split_name} {unit}"
    if result.image_count < result.total_count:
        sentences = [f"Evaluated on a random {result.image_count:,} of the {population}."]
    else:
        sentences = [f"Evaluated on all {population}."]
    if result.excluded_count:
        sentences.append(f"Excluded {result.excluded_count:,} other image(s) that a compared run trained on.")
    occluded_area = f"{100 * result.levels[-1]:g}% of each {result.scorer.occlusion_unit}"
    if len(result.levels) > 1:
        level_range = f"from {100 * result.levels[0]:g}% to {occluded_area}"
        sentences.append(f"Values are means over {len(result.levels)} occlusion levels, {level_range}.")
    else:
        sentences.append(f"Occlusion covers {occluded_area}.")
    return " ".join(sentences)


def format_checkpoint_lines(result: OcclusionResult) -> list[str]:
    """Return a line for each model whose checkpoints are known."""
    return [
        f"Checkpoint{'s' if len(paths) > 1 else ''} of {model}: {', '.join(paths)}"
        for model, paths in result.checkpoints.items()
        if paths
    ]


def format_conclusion(result: OcclusionResult) -> list[str]:
    """Return a headline and its supporting sentences. Models are ranked on the unseen occluders, if there are any."""
    sign = result.scorer.sign
    metric = result.scorer.title
    occluders = result.unseen_occluders or result.occluders
    scores = {model: result.score(model, occluders).value for model in result.models}
    clean_scores = {model: result.clean(model).value for model in result.models}
    best, *other_models = sorted(result.models, key=lambda model: sign * scores[model])
    if not other_models:
        return [
            f"Occlusion changes the {metric} of {best} from {format_percent(clean_scores[best])}% "
            f"to {format_percent(scores[best])}%.",
            f"That is {_format_percentage_points(result.added(best, occluders))}, "
            f"over {_format_occluder_count(result)}.",
            _format_worst_occluder(result, best),
        ]
    second_best = other_models[0]
    # As in the tables, a difference is the later model minus the earlier one, whichever is better.
    earlier, later = sorted((best, second_best), key=result.models.index)
    difference = result.compute_difference(later, earlier, occluders)
    clean_difference = result.compute_difference(later, earlier, levels=0)
    if not difference.excludes_zero:
        headline = f"No significant difference between {best} and {second_best} under occlusion."
    elif clean_difference.excludes_zero and sign * (clean_scores[best] - clean_scores[second_best]) > 0:
        headline = f"{best} is the most robust to occlusion, but is worse on clean images."
    else:
        headline = f"{best} is the most robust to occlusion."
    sentences = [
        headline,
        f"Over {_format_occluder_count(result)}, the {metric} of {later} is {format_percent(scores[later])}% "
        f"and that of {earlier} is {format_percent(scores[earlier])}%: {_format_percentage_points(difference)}.",
        f"On clean images it is {format_percent(clean_scores[later])}% against "
        f"{format_percent(clean_scores[earlier])}%: {_format_percentage_points(clean_difference)}.",
        _format_worst_occluder(result, best),
    ]
    if min(result.seed_counts[best], result.seed_counts[second_best]) == 1:
        sentences.append("For a model with one seed, the intervals do not include the variance between seeds.")
    return sentences


def _format_occluder_count(result: OcclusionResult) -> str:
    count = len(result.unseen_occluders or result.occluders)
    noun = "occluders" if count > 1 else "occluder"
    if not any(result.seen_occluders.values()):
        return f"{count} {noun}"
    if result.unseen_occluders:
        return f"{count} {noun} unseen in training"
    return f"{count} {noun}, each seen in training by at least one model"


def _format_worst_occluder(result: OcclusionResult, model: str) -> str:
    scores = {occluder: result.score(model, occluder).value for occluder in result.occluders}
    worst = max(scores, key=lambda occluder: result.scorer.sign * scores[occluder])
    return f"The hardest occluder for {model} is {worst}: {result.scorer.title} {format_percent(scores[worst])}%."


def _format_percentage_points(estimate: IntervalEstimate) -> str:
    value = format_percent(estimate.value, signed=True)
    return f"{value} points (95% interval {format_interval(estimate, signed=True)})"
