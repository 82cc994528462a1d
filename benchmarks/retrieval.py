"""Re-identification scoring against the usual NumPy loop, on embeddings of Market-1501's size and shape.

    python benchmarks/retrieval.py [--width 512]

The usual loop is as the common re-ID libraries write it; the tuned one has no Python loop over the gallery. All score
the same distances, whose own time is given too. Memory is measured in a fresh process, with ten times the gallery.
"""

import argparse
import multiprocessing
import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from erasing_app.metrics.retrieval import (
    compute_embedding_query_metrics,
    compute_query_retrieval_metrics,
    compute_retrieval_scores,
    iterate_shifted_distance_blocks,
)

QUERY_COUNT = 3368
GALLERY_SIZE = 19732
IDENTITY_COUNT = 750
CAMERA_COUNT = 6


def generate_embeddings(gallery: int, width: int) -> tuple[torch.Tensor, torch.Tensor, np.ndarray, np.ndarray]:
    """Return embeddings with 19% junk, 14% distractors, and enough noise for a realistic mAP."""
    torch.manual_seed(0)
    identities = torch.randint(1, IDENTITY_COUNT + 1, (QUERY_COUNT + gallery,))
    points = torch.randn(len(identities), width).mul_(0.45 * width**0.25)
    centers = torch.randn(IDENTITY_COUNT + 1, width)
    for chunk, chunk_identities in zip(points.split(4096), identities.split(4096), strict=True):
        chunk += centers[chunk_identities]
    random_values = torch.rand(gallery)
    identities[QUERY_COUNT:] = torch.where(
        random_values < 0.19, -1, torch.where(random_values < 0.33, 0, identities[QUERY_COUNT:])
    )
    points[identities <= 0] = points[identities <= 0].flip(1)
    ids = torch.stack([identities, torch.randint(CAMERA_COUNT, identities.shape)], 1).numpy()
    return points[:QUERY_COUNT], points[QUERY_COUNT:], ids[:QUERY_COUNT], ids[QUERY_COUNT:]


def score_with_loop(distances: np.ndarray, query_ids: np.ndarray, ids: np.ndarray, tuned: bool) -> dict[str, float]:
    identities, cameras = ids.T.copy()
    first_matches = []
    precisions = []
    for order, (identity, camera) in zip(np.argsort(distances, 1), query_ids, strict=True):
        same = identities[order] == identity
        matches = same[~(same & (cameras[order] == camera))]
        if matches.any():
            first_matches.append(matches[0])
            hits = matches.cumsum()
            precision_curve = (
                hits / np.arange(1, len(hits) + 1) if tuned else [n / (i + 1.0) for i, n in enumerate(hits)]
            )
            precisions.append((np.asarray(precision_curve) * matches).sum() / matches.sum())
    return {"rank1": np.mean(first_matches), "map_steps": np.mean(precisions)}


def score_with_kernel(*case: object) -> dict[str, float]:
    return compute_retrieval_scores(compute_query_retrieval_metrics(*case))


def measure_large_gallery(width: int) -> None:
    case = generate_embeddings(10 * GALLERY_SIZE, width)
    start = time.perf_counter()
    compute_embedding_query_metrics(*case)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e6
    print(f"Ten times the gallery: {time.perf_counter() - start:.1f} s, and {peak:.2f} GB for the whole process")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=512, help="the embedding dimension")
    width = parser.parse_args().width
    queries, gallery, query_ids, ids = generate_embeddings(GALLERY_SIZE, width)
    gallery, ids = gallery[ids[:, 0] != -1], ids[ids[:, 0] != -1]  # every reader drops the junk
    start = time.perf_counter()
    distances = torch.cat([*iterate_shifted_distance_blocks(queries, gallery)]).numpy()
    print(f"distances: {time.perf_counter() - start:.2f} s")
    score_with_kernel(distances[:9], query_ids[:9], ids)  # loads the compiled kernel
    times = []
    for name, score in (
        ("ours", score_with_kernel),
        ("tuned", partial(score_with_loop, tuned=True)),
        ("usual", partial(score_with_loop, tuned=False)),
    ):
        start = time.perf_counter()
        scores = score(distances, query_ids, ids)
        times.append(time.perf_counter() - start)
        metrics = f"rank-1 {scores['rank1']:.6f}, mAP by steps {scores['map_steps']:.6f}"
        print(f"{name}: {times[-1]:.2f} s, {times[-1] / times[0]:.1f} times ours; {metrics}")
    process = multiprocessing.get_context("spawn").Process(target=measure_large_gallery, args=[width])
    process.start()
    process.join()


if __name__ == "__main__":
    main()
