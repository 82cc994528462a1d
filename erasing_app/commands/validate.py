"""Score a run on its validation data. Flags such as --data.root override the run's stored settings."""

from erasing_app.engine.evaluation import evaluate_run


def main(arguments: list[str]) -> None:
    evaluate_run("validate", __doc__, arguments)
