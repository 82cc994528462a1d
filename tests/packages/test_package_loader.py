import multiprocessing
from itertools import chain, islice, repeat

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from erasing_app import Flip, Generation, Packages, PadCrop, RandomErasing
from erasing_app.errors import UserError
from erasing_app.packages.hard_mining import select_hard_samples
from erasing_app.packages.samples import Arrays
from erasing_app.structures.batch import concatenate_batches
from erasing_app.transforms.geometry.crop_flip import AlternatingFlip

IMAGES = torch.randint(200, (50, 1, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
INDICES = torch.arange(50)


def create_loader(**settings):
    transforms = {"generation": Generation(), "erasing": RandomErasing(), "geometry": {"crop": PadCrop(), "f": Flip()}}
    return Packages(IMAGES, INDICES, **{"batch_size": 4, "size": 12, **transforms, **settings})


def read_batches(loader, batch_count):
    return concatenate_batches(islice(chain.from_iterable(repeat(loader)), batch_count))


def assert_equal_batches(actual, expected):
    torch.testing.assert_close(actual.tensors, expected.tensors, rtol=0, atol=0)


class LargestTargetSelector:
    share = 0.5

    def __init__(self):
        self.scored_packages = []

    def select_indices(self, package_index, shard, count):
        self.scored_packages.append(shard)
        return select_hard_samples(shard.targets.flatten(1)[:, -1] if shard.targets.ndim > 1 else shard.targets, count)


class FailingDataset(Arrays):
    def get_batch(self, *arguments):
        raise OSError("unreadable sample")


@given(batch_size=st.integers(1, 60), size=st.integers(1, 120), seed=st.integers(0, 99))
def test_packages_yield_each_sample_once_per_epoch(batch_size, size, seed):
    images, indices = read_batches(Packages(IMAGES, INDICES, batch_size=batch_size, size=size, seed=seed), 100)
    assert torch.equal(images, IMAGES[indices])
    assert torch.equal(indices[:100].view(2, 50).sort().values, INDICES.expand(2, 50))
    assert not torch.equal(indices[:50], indices[50:100])


def test_packages_do_not_depend_on_worker_count():
    assert_equal_batches(read_batches(create_loader(num_workers=2), 30), read_batches(create_loader(), 30))


def test_packages_close_stops_the_workers():
    other_processes = set(multiprocessing.active_children())
    loader = create_loader(num_workers=2)
    read_batches(loader, 1)
    workers = set(multiprocessing.active_children()) - other_processes
    loader.close()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_packages_stop_the_workers_while_a_traceback_is_alive():
    other_processes = set(multiprocessing.active_children())
    with pytest.raises(OSError, match="unreadable sample") as error_info:
        read_batches(Packages(FailingDataset(IMAGES, INDICES), num_workers=2), 1)
    assert error_info.traceback
    assert set(multiprocessing.active_children()) <= other_processes


@pytest.mark.parametrize("position", [1, 3, 13, 14, 26])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_packages_resume_exactly_from_any_position(position, accumulate):
    interrupted = create_loader(accumulate=accumulate)
    resumed = create_loader(accumulate=accumulate)
    earlier_samples = read_batches(interrupted, position)
    resumed.load_state_dict(interrupted.state_dict())
    actual = concatenate_batches([earlier_samples, read_batches(resumed, 30 - position)])
    assert_equal_batches(actual, read_batches(create_loader(), 30 // accumulate))


def test_packages_erasing_does_not_change_order_or_geometry():
    erased = read_batches(create_loader(erasing=RandomErasing(fill=255)), 30)
    unerased = read_batches(create_loader(erasing=None), 30)
    assert torch.equal(erased.targets, unerased.targets)
    assert erased.images[erased.images != unerased.images].unique().tolist() == [255]


def test_packages_select_before_erasing_and_shuffle_the_selection():
    loader = create_loader(size=48, erasing=RandomErasing(1, fill=255))
    loader.selector = LargestTargetSelector()
    images, indices = read_batches(loader, 6)
    (package,) = loader.selector.scored_packages
    assert len(package.images) == 48
    assert package.images.max() < 255
    assert sorted(indices.tolist()) == sorted(package.targets.tolist())[24:]
    assert indices.tolist() != sorted(indices.tolist(), reverse=True)
    scored_images = package.images[(package.targets == indices[:, None]).int().argmax(1)]
    assert images[images != scored_images].unique().tolist() == [255]


def test_packages_keep_content_regions_aligned_with_images():
    regions = torch.tensor([[index % 5, index % 3, 9, 12] for index in range(50)])
    images = torch.zeros(50, 3, 16, 16, dtype=torch.uint8)
    for image, (left, top, right, bottom) in zip(images, regions.tolist(), strict=True):
        image[:, top:bottom, left:right] = 1
    boxes = torch.cat([regions, torch.zeros(50, 1), INDICES[:, None]], 1)[:, None]
    transforms = {"geometry": {"flip": Flip()}, "erasing": RandomErasing(1, fill=255)}
    loader = Packages(Arrays(images, boxes, "boxes", regions), batch_size=4, size=16, num_workers=1, **transforms)
    loader.selector = LargestTargetSelector()
    batch = read_batches(loader, 10)
    assert set(batch.content_regions[:, 2].tolist()) > {9}
    assert torch.equal(batch.targets[:, 0, :4].long(), batch.content_regions)
    for image, (left, top, right, bottom) in zip(batch.images, batch.content_regions.tolist(), strict=True):
        assert image[:, top:bottom, left:right].all()
        assert image.count_nonzero() == 3 * (right - left) * (bottom - top)


def test_select_hard_samples_skips_the_largest_losses():
    assert select_hard_samples(torch.tensor([3.0, 9, 1, 5, 7, 0, 2, 4, 6, 8]), 3, skip=0.2).tolist() == [4, 8, 3]


def test_packages_reject_indivisible_batch_size_and_name_the_nearest():
    with pytest.raises(UserError, match="9 or 12"):
        read_batches(create_loader(batch_size=10, accumulate=3), 1)


@pytest.mark.parametrize("size", [4, 12, 64])
def test_alternating_flip_flips_each_sample_in_every_other_epoch(size):
    loader = create_loader(generation=None, erasing=None, geometry={"flip": AlternatingFlip()}, size=size)
    images, indices = read_batches(loader, 50)
    is_flipped = (images == IMAGES[indices].flip(3)).flatten(1).all(1)
    assert torch.equal(images[~is_flipped], IMAGES[indices[~is_flipped]])
    is_flipped_by_sample = is_flipped.view(4, 50).gather(1, indices.view(4, 50).argsort())
    assert (is_flipped_by_sample[1:] != is_flipped_by_sample[:-1]).all()
    assert is_flipped_by_sample.sum(1).tolist() == [25] * 4
