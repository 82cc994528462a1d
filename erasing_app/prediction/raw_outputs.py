"""A network's raw outputs as a CSV file."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from erasing_app.prediction.base import PredictionOptions, PredictionWriter, write_prediction_csv


class RawOutputWriter(PredictionWriter):
    """Write one row for each image: its `path`, and its flattened outputs.

    The columns are named by `output_names` if there is one name for each output, and else `output_0`, `output_1`, ...
    """

    supported_options = ()

    def __init__(self, options: PredictionOptions, output_names: Sequence[str]) -> None:
        super().__init__(options)
        self.output_names = output_names
        self.output_path = self.resolve_output_csv_path(options, "outputs.csv")

    def process_prediction(self, index: int, original_size: tuple[int, int], outputs: Tensor) -> list[float]:
        # Nine significant digits identify a float32 value. Numbers, unlike text, keep a leading minus sign in the CSV.
        return [float(f"{value:.9g}") for value in outputs.flatten().tolist()]

    def write_results(self, predictions: Mapping[int, list[float]]) -> str:
        column_names = self.output_names
        output_count = max(map(len, predictions.values()), default=len(column_names))
        if output_count != len(column_names):
            column_names = [f"output_{index}" for index in range(output_count)]
        rows = ([str(self.image_paths[index]), *predictions[index]] for index in sorted(predictions))
        write_prediction_csv(self.output_path, ["path", *column_names], rows)
        return f"Wrote the outputs for {len(predictions):,} image(s) to {self.output_path}"
