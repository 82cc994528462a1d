"""The nearest gallery images of each query as a CSV file, and as image grids."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from erasing_app.datasets.preprocessing import read_network_input
from erasing_app.errors import check_argument
from erasing_app.metrics.retrieval import iterate_shifted_distance_blocks
from erasing_app.prediction.base import PredictionOptions, PredictionWriter, write_prediction_csv
from erasing_app.structures.spec import Spec
from erasing_app.visualization.image_grid import save_image_grid

HEADER = ("path", "rank", "match", "distance")
DEFAULT_TOP_K = 10
MAX_DRAWN_MATCHES = 10

Matches = list[tuple[int, float]]
"""The index and the distance of each match, nearest first."""


class RetrievalWriter(PredictionWriter):
    """Writes the `top_k` nearest gallery images of each query. A file is never its own match.

    `image_paths` holds the queries, followed by the gallery images that are not also queries.
    """

    supported_options = ("gallery", "top_k", "draw")

    def __init__(self, options: PredictionOptions, spec: Spec) -> None:
        super().__init__(options)
        check_argument(
            options.gallery, "Re-identification requires --gallery: the image files or directories to search."
        )
        self.spec = spec
        self.top_k = DEFAULT_TOP_K if options.top_k is None else options.top_k
        check_argument(self.top_k >= 1, f"--top_k must be 1 or more; got {self.top_k}.")
        gallery_paths = self.list_inputs(options.gallery or ())
        self.drawing_paths = (
            self.plan_output_image_paths(options, options.draw, "--draw", ".png", gallery_paths) if options.draw else []
        )
        self.output_path = self.resolve_output_csv_path(options, "matches.csv", gallery_paths)
        self.query_count = len(self.image_paths)
        index_by_path = {path.resolve(): index for index, path in enumerate(self.image_paths)}
        gallery_indices = []
        for path in gallery_paths:
            index = index_by_path.setdefault(path.resolve(), len(self.image_paths))
            if index == len(self.image_paths):
                self.image_paths.append(path)
            gallery_indices.append(index)
        self.gallery_indices = list(dict.fromkeys(gallery_indices))

    def process_prediction(self, index: int, original_size: tuple[int, int], outputs: Tensor) -> Tensor:
        return outputs.clone()

    def write_results(self, predictions: Mapping[int, Tensor]) -> str:
        queries = [index for index in range(self.query_count) if index in predictions]
        gallery = [index for index in self.gallery_indices if index in predictions]
        matches_by_query = dict(self._find_matches(predictions, queries, gallery)) if queries and gallery else {}
        rows = (
            [str(self.image_paths[query]), rank, str(self.image_paths[match]), f"{distance:.4f}"]
            for query, matches in matches_by_query.items()
            for rank, (match, distance) in enumerate(matches, 1)
        )
        write_prediction_csv(self.output_path, HEADER, rows)
        summary = (
            f"Wrote the nearest of {len(gallery):,} gallery image(s) for {len(matches_by_query):,} query image(s) "
            f"to {self.output_path}"
        )
        if self.image_directory:
            for query, matches in matches_by_query.items():
                self._save_prediction_visualization(query, matches[:MAX_DRAWN_MATCHES])
            summary += f", and drew them in {self.image_directory}"
        return summary

    def _find_matches(
        self, embeddings: Mapping[int, Tensor], queries: list[int], gallery: list[int]
    ) -> Iterator[tuple[int, Matches]]:
        query_embeddings = torch.stack([embeddings[index] for index in queries])
        gallery_embeddings = torch.stack([embeddings[index] for index in gallery])
        candidate_count = min(self.top_k + 1, len(gallery))
        distance_blocks = iterate_shifted_distance_blocks(query_embeddings, gallery_embeddings)
        candidates = torch.cat([block.topk(candidate_count, largest=False).indices for block in distance_blocks])
        for query, columns in zip(queries, candidates, strict=True):
            # The distances are recomputed, because a difference of squares loses most digits of a small one.
            distances = (gallery_embeddings[columns] - embeddings[query]).norm(dim=1)
            ranking = sorted(zip(distances.tolist(), columns.tolist(), strict=True))
            matches = [(gallery[column], distance) for distance, column in ranking if gallery[column] != query]
            yield query, matches[: self.top_k]

    def _save_prediction_visualization(self, query: int, matches: Matches) -> None:
        indices = [query, *(match for match, _ in matches)]
        images = torch.stack([read_network_input(self.image_paths[index], self.spec)[0] for index in indices])
        captions = [
            f"{rank}: {distance:.2f}\n{self.image_paths[match].name}"
            for rank, (match, distance) in enumerate(matches, 1)
        ]
        heading = f"The nearest matches of {self.image_paths[query].name}, with their distances"
        with self.record_output_image(self.drawing_paths[query]) as path:
            save_image_grid({heading: (images, ["query", *captions])}, path, MAX_DRAWN_MATCHES + 1)
