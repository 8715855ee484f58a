"""The size of the buffer of shuffle="chunks".

If the stored order follows the labels, a batch has at most as many labels as its buffer has groups
of chunks. The size depends on the data alone, so that all ranks and machines compute one order.
"""

import numpy as np

from h5fast.training._samples.footprint import INDEX_BYTES, MIB, USUAL_BUFFER, Footprint, Groups

# The samples in a buffer, and the most in one group: larger groups are split, unless this is 0.
type BufferSize = tuple[int, int]

# Selects the size that states 1 to 3 imply, which depends on the number of ranks.
UNRECORDED: BufferSize = (0, 0)

_PREFERRED_GROUP_COUNT, _PREFERRED_MAX_BYTES = 32, 128 * MIB
_MIN_GROUP_COUNT, _MAX_BYTES = 16, 1024 * MIB
# With this many buffers, the first batch does not wait for the whole of a small dataset.
_PREFERRED_BUFFER_COUNT = 8
_MIN_BYTES = 8 * MIB


def get_sample_bytes(footprint: Footprint) -> int:
    """Return the memory that one sample occupies in a buffer."""
    return footprint.stored_bytes_per_sample + INDEX_BYTES


def choose_buffer_size(footprint: Footprint, requested_bytes: int | None) -> BufferSize:
    assert footprint.groups is not None
    sample_bytes = get_sample_bytes(footprint)
    if requested_bytes is not None:
        return min(max(requested_bytes // sample_bytes, 1), footprint.size), 0
    group_sizes = np.diff(footprint.groups.bounds)
    # Weighted by samples, so that many small groups do not hide a few large ones.
    group_size = int(np.average(group_sizes, weights=group_sizes))
    sample_count = max(
        _MIN_BYTES // sample_bytes,
        min(USUAL_BUFFER // sample_bytes, footprint.size // _PREFERRED_BUFFER_COUNT),
        min(_PREFERRED_GROUP_COUNT * group_size, _PREFERRED_MAX_BYTES // sample_bytes),
        _MIN_GROUP_COUNT * group_size,
    )
    sample_count = min(sample_count, footprint.size)
    max_sample_count = max(_MAX_BYTES // sample_bytes, _MIN_GROUP_COUNT)
    if sample_count <= max_sample_count:
        return sample_count, 0
    # Each part of a split group decodes its chunks again, which bounds memory at a cost in time.
    return max_sample_count, max_sample_count // _MIN_GROUP_COUNT


def apply_buffer_size(groups: Groups, size: BufferSize, rank_sample_count: int) -> Groups:
    """Return `groups` with the `bounds` and `buffer_samples` that `size` specifies."""
    bounds, (sample_count, max_group_size) = groups.bounds, size
    if size == UNRECORDED:
        two_groups = 2 * int(bounds[-1]) // (len(bounds) - 1)
        sample_count = max(1, min(groups.buffer_samples, max(rank_sample_count // 8, two_groups)))
    elif max_group_size:
        group_sizes = np.diff(bounds)
        large = np.flatnonzero(group_sizes > max_group_size)
        splits = (
            start + np.arange(part_count) * length // part_count
            for start, length in zip(bounds[large], group_sizes[large], strict=True)
            for part_count in [-(-length // max_group_size)]
        )
        bounds = np.unique(np.concatenate([bounds, *splits]))
    return Groups(bounds, groups.by_row, sample_count)
