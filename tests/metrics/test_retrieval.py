import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from erasing_app.metrics import retrieval
from erasing_app.optim.svdnet import compute_svdnet_frozen_step_ranges, orthogonalize_weight
from erasing_app.packages.identity_sampler import IdentitySampler
from erasing_app.tasks.reidentification import compute_batch_hard_triplet_loss


def compute_reference_metrics(distances, query, gallery):
    """Return the first match's rank and both APs by iterating over the ranking, as the official script does."""
    is_match = [identity == query[0] != -1 and camera != query[1] for identity, camera in gallery]
    if not any(is_match):
        return 0, 0, 0
    first_rank = trapezoid_ap = step_ap = match_count = rank = previous_recall = 0
    previous_precision = 1
    for index in sorted(range(len(gallery)), key=distances.__getitem__):
        if gallery[index][0] == -1 or tuple(gallery[index]) == tuple(query):
            continue
        rank += 1
        if is_match[index]:
            match_count += 1
            first_rank = first_rank or rank
        recall = match_count / sum(is_match)
        precision = match_count / rank
        trapezoid_ap += (recall - previous_recall) * (previous_precision + precision) / 2
        step_ap += (recall - previous_recall) * precision
        previous_recall = recall
        previous_precision = precision
    return first_rank, trapezoid_ap, step_ap


@given(st.integers(0, 2**31), st.integers(1, 60), st.sampled_from([7, 100, 2**24]))
def test_rank_embeddings_matches_reference_with_junk_distractors_and_ties(seed, size, block_size):
    rng = np.random.default_rng(seed)
    queries = rng.integers((1, 1), (7, 4), (40, 2))
    gallery = rng.integers((-1, 1), (6, 4), (size, 2))
    embeddings = [torch.from_numpy(rng.integers(-2, 3, (len(records), 2))).float() for records in (queries, gallery)]
    distances = (embeddings[0][:, None] - embeddings[1]).square().sum(2).tolist()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "MAX_BLOCK_ELEMENTS", block_size)
        query_metrics = retrieval.compute_embedding_query_metrics(*embeddings, queries, gallery)
    np.testing.assert_allclose(
        query_metrics, [compute_reference_metrics(*case, gallery) for case in zip(distances, queries, strict=True)]
    )


def test_retrieval_scores_match_worked_example():
    gallery = np.array([(1, 1), (0, 2), (-1, 2), (1, 2), (2, 2), (1, 3)])
    query_metrics = retrieval.compute_query_retrieval_metrics(
        np.arange(6.0)[None].repeat(2, 0), np.array([(1, 1), (3, 1)]), gallery
    )
    expected = {"rank1": 0, "rank5": 1, "rank10": 1, "map": (1 / 4 + (1 / 3 + 1 / 2) / 2) / 2, "map_steps": 0.5}
    assert retrieval.compute_retrieval_scores(query_metrics) == pytest.approx(expected)


@given(st.integers(0, 2**31), st.integers(2, 24), st.integers(2, 24))
def test_orthogonalize_weight_preserves_distances(seed, input_count, output_count):
    generator = torch.Generator().manual_seed(seed)
    weight, features = (
        torch.randn(row_count, input_count, generator=generator).double() for row_count in (output_count, 9)
    )
    orthogonal_weight = orthogonalize_weight(weight)
    gram = orthogonal_weight @ orthogonal_weight.T
    torch.testing.assert_close(gram, gram.diag().diag())
    torch.testing.assert_close(torch.pdist(features @ orthogonal_weight.T), torch.pdist(features @ weight.T))
    assert ((orthogonal_weight * weight).sum(1) >= 0).all()
    torch.testing.assert_close(orthogonalize_weight(orthogonal_weight), orthogonal_weight)


def test_restraint_intervals_match_paper():
    assert compute_svdnet_frozen_step_ranges(137_000) == [
        range(start, start + 8000) for start in range(25_000, 137_000, 16_000)
    ]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=60), st.integers(2, 5))
def test_identity_sampler_groups_share_a_label_and_cover_all_samples(labels, size):
    labels = torch.tensor(labels)
    sampler = IdentitySampler(labels, size)
    order = sampler.shuffle_indices(torch.Generator().manual_seed(0)).view(-1, size)
    assert order.numel() == len(sampler)
    assert order.unique().tolist() == list(range(len(labels)))
    for group in order:
        assert len(labels[group].unique()) == 1
        assert len(group.unique()) == min(size, (labels == labels[group[0]]).sum())


def test_batch_hard_triplet_loss_matches_reference():
    embeddings = torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
    identities = torch.arange(12) // 3
    distances = torch.cdist(embeddings, embeddings)
    expected = [
        max(0, row[identities == identity].max() - row[identities != identity].min() + 0.5)
        for row, identity in zip(distances, identities, strict=True)
    ]
    torch.testing.assert_close(
        compute_batch_hard_triplet_loss(embeddings, identities, embeddings, identities, 0.5), torch.tensor(expected)
    )
