"""Score a run on its test data. The run's own settings apply; flags such as --data.root override them."""

from erasing_app.engine.evaluation import evaluate_run


def main(arguments: list[str]) -> None:
    evaluate_run("test", __doc__, arguments)
