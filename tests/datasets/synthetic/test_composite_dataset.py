import torch

from erasing_app.datasets.synthetic.composite_dataset import CompositeDataset
from erasing_app.packages.samples import Arrays
from erasing_app.transforms.geometry.generation import Generation

ALL_INDICES = torch.arange(50)


def create_bar_dataset(**options):
    """Return white bars that touch the bottom edge, on dark noise. Their transparent pixels are white too."""
    cutouts = torch.full((50, 2, 40, 40), 255, dtype=torch.uint8)
    cutouts[:, 1] = 0
    cutouts[:, 1, 10:, 15:25] = 255
    return CompositeDataset(cutouts, ALL_INDICES % 3, torch.randint(20, (5, 1, 50, 50), dtype=torch.uint8), **options)


def test_get_batch_warps_masks_and_keeps_objects_on_the_edge():
    torch.manual_seed(0)
    images, masks = create_bar_dataset(masks=True).get_batch(ALL_INDICES, Generation(brightness=0).move)
    assert len(masks.unique(dim=0)) == 50
    assert images[:, 0][masks == 1].min() >= 127
    assert images[:, 0][masks == 0].max() <= 128 + 10
    assert masks[:, -1].any(1).float().mean() > 0.95


def test_get_batch_samples_backgrounds_from_generator():
    dataset = create_bar_dataset(camera=True)
    first, repeated, reseeded = (
        dataset.get_batch(ALL_INDICES, None, torch.Generator().manual_seed(seed)) for seed in (0, 0, 1)
    )
    assert torch.equal(first.images, repeated.images)
    assert (first.images != reseeded.images).flatten(1).any(1).all()
    assert torch.equal(first.targets, ALL_INDICES % 3)


def test_materialize_samples_fixes_backgrounds():
    materialized = Arrays(*create_bar_dataset().materialize_samples(torch.Generator().manual_seed(0)))
    assert torch.equal(
        materialized.get_batch(ALL_INDICES).images[7], materialized.get_batch(ALL_INDICES[7:8]).images[0]
    )
    assert len(materialized.images.unique(dim=0)) > 40
