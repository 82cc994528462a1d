"""Train one preset five ways at equal steps, and compare the models on occluders that none of them saw in training.

    python benchmarks/robustness.py fashion-mnist-fast --root DIR --out DIR [--seeds 0 1 2] [fit flags]

Finished runs in DIR are kept. It prints the tables, and leaves the reports and figure3.png in DIR.
"""

import argparse
import csv
import json
from pathlib import Path
from statistics import mean

from erasing_app.cli import main as erasing_app
from erasing_app.visualization.drawing import COLORS
from erasing_app.visualization.figures import create_figure

VARIANTS = {
    "plain": ["-c", "without/erasing"],
    "erasing": ["-c", "with/erasing"],
    "robust": ["-c", "with/robust"],
    "cutmix": ["-c", "without/erasing", "--model", "rivals.CutMix"],
    "trivialaugment": ["-c", "without/erasing", "--data.erasing", "rivals.TrivialAugment"],
}
RIVALS = ("cutmix", "trivialaugment")
LEVELS = ("0.2", "0.3", "0.4", "0.5")
MARKERS = "os^Dv"


def run_command(*arguments: object) -> None:
    erasing_app([str(argument) for argument in arguments])


def read_csv_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def print_table(header: list[str], lines: list[list[str]]) -> None:
    print()
    for cells in (header, ["---", *["--:"] * (len(header) - 1)], *lines):
        print(f"| {' | '.join(cells)} |")


def print_tables(report: Path, runs: dict[str, list[Path]], names: dict[str, str]) -> None:
    """Print each run's clean error on all test images, and the occluded errors in `report`."""
    curves = read_csv_rows(report / "occlusion.csv")
    summary = read_csv_rows(report / "summary.csv")
    added = {row["model"]: row for row in summary if (row["occluder"], row["metric"]) == ("never met", "added_error")}
    lines = []
    for variant, directories in runs.items():
        results = [json.loads((directory / "summary.json").read_text()) for directory in directories]
        clean = [100 * result["test"]["error"] for result in results]
        value, low, high = (100 * float(added[names[variant]][key]) for key in ("value", "low", "high"))
        seeds = f" ({', '.join(f'{error:.2f}' for error in clean)})" if len(clean) > 1 else ""
        ratio = value / 100 / float(added[names["erasing"]]["value"])
        cells = [f"{mean(clean):.2f}{seeds}", f"{value:.1f} ({low:.1f} to {high:.1f})", f"{ratio:.2f}"]
        lines.append([variant, f"{results[0]['steps']:,}", *cells])
    print_table(["trained with", "steps", "clean error", "added error, unseen", "against erasing"], lines)

    seen = {(row["model"], row["occluder"]) for row in summary if row["met"] == "True"}
    half_level_errors = {
        (row["model"], row["occluder"]): 100 * float(row["value"]) for row in curves if row["level"] == "0.5"
    }
    lines = [
        [
            occluder,
            *(
                f"{half_level_errors[names[variant], occluder]:.1f}"
                + (" (seen)" if (names[variant], occluder) in seen else "")
                for variant in runs
            ),
        ]
        for occluder in dict.fromkeys(occluder for _, occluder in half_level_errors)
    ]
    print_table(["error at 50% occlusion", *runs], lines)


def plot_figure_3(report: Path, names: dict[str, str], title: str, path: Path) -> None:
    curves = read_csv_rows(report / "occlusion.csv")
    with create_figure(path, 4.2, 3.3) as figure:
        axes = figure.subplots()
        for (variant, name), color, marker in zip(names.items(), COLORS, MARKERS, strict=False):
            level, value, low, high = (
                [100 * float(row[key]) for row in curves if row["model"] == name]
                for key in ("level", "value", "low", "high")
            )
            axes.fill_between(level, low, high, color=color, alpha=0.2, linewidth=0)
            axes.plot(level, value, color=color, marker=marker, markersize=3.5, label=variant)
        axes.set(title=title, xlabel="% occluded by one noise rectangle", ylabel="test error, %", ylim=(0, 100))
        axes.legend(frameon=False)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("preset")
    parser.add_argument("--root", type=Path, required=True, help="the directory that holds the data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--rival_seeds", nargs="+", type=int, help="other seeds for CutMix and TrivialAugment")
    parser.add_argument("--arms", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--limit", default="all", help="how many test images to occlude")
    parser.add_argument("--only_train", action="store_true", help="for sharing the runs among processes")
    args, flags = parser.parse_known_args()
    if not args.only_train and "erasing" not in args.arms:
        parser.error("the table compares each variant with erasing: add it to --arms")

    seeds = {variant: (variant in RIVALS and args.rival_seeds) or args.seeds for variant in args.arms}
    runs = {variant: [args.out / f"{variant}-{seed}" for seed in seeds[variant]] for variant in args.arms}
    for variant, directories in runs.items():
        for seed, directory in zip(seeds[variant], directories, strict=True):
            config_args = ["-c", args.preset, "-c", "without/selection", *VARIANTS[variant], *flags]
            run_command(
                "fit", *config_args, "--data.root", args.root, "--seed_everything", seed, "--run_dir", directory
            )
    if args.only_train:
        return
    occlusion_args = [
        "occlusion",
        *(directory for directories in runs.values() for directory in directories),
        "--limit",
        args.limit,
    ]
    occlusion_args += ["--data.root", args.root, "--trust", "rivals.CutMix", "rivals.TrivialAugment"]
    run_command(*occlusion_args, "--levels", *LEVELS, "--out", args.out / "report")
    run_command(*occlusion_args, "--occluders", "rectangle-noise", "--out", args.out / "figure3")
    names = {variant: variant if len(directories) > 1 else directories[0].name for variant, directories in runs.items()}
    print_tables(args.out / "report", runs, names)
    plot_figure_3(args.out / "figure3", names, args.preset, args.out / "figure3.png")


if __name__ == "__main__":
    main()
