"""Fields that are patterns pair by what they matched."""

import sys

import h5py
import numpy as np
import pytest
from oracle import counting, through_pickle

import h5fast


def write(path, datasets, **options):
    """Each dataset is given as its value and its number of rows."""
    with h5py.File(path, "w") as f:
        for name, (value, rows) in datasets.items():
            f.create_dataset(name, data=np.full((rows, 2), value), **options)
    return path


def pairs(data):
    batch = data[:]
    return list(zip(*(batch[key][:, 0].tolist() for key in batch), strict=True))


@pytest.mark.parametrize("window", [None, 2, "file"])
@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (("data/demo_{}/obs", "data/demo_{}/act"), ("data/*/obs", "data/*/act")),
        (("data/demo_{}/obs", "data/demo_{}/act"), ("data/*/obs", "/data/demo_?/act")),
        (("obs_{}", "act_{}"), ("obs_*", "act_[0-9]")),
        (("obs/{}", "more/a.c+t_{}_x"), ("obs/*", b"more/a.c+t_*_x")),
        (("v[m]/e{}_obs_1", "t[s]/e{}_act_1"), ("v[m]/e*_obs_*", "t[s]/e*_act_*")),
    ],
)
def test_a_missing_partner_is_named(tmp_path, names, patterns, window):
    datasets = {names[0].format(n): (n, 4) for n in (0, 2, 3)}
    datasets |= {names[1].format(n): (n, 4) for n in (0, 1, 3)}
    path = write(tmp_path / "a.h5", datasets)
    with pytest.raises(ValueError, match="no partner") as caught:
        h5fast.Dataset(path, patterns, window=window)
    assert all(
        part in str(caught.value) for part in (names[0].format(2), "a.h5", repr(patterns[1]))
    )


def test_a_partner_is_missed_in_either_field_and_must_be_in_the_same_file(tmp_path):
    both = {"0/obs": (0, 3), "0/act": (0, 3)}
    a = write(tmp_path / "a.h5", both | {"1/obs": (1, 3)})
    b = write(tmp_path / "b.h5", both | {"1/act": (1, 3)})
    for paths, alone in (([a, b], r"'/1/obs' in \S*a\.h5"), ([b], r"'/1/act' in \S*b\.h5")):
        with pytest.raises(ValueError, match=alone):
            h5fast.Dataset(paths, ["*/obs", "*/act"])


# "a_obs" sorts after "a_c_obs", but "a_act" before "a_c_act".
ROWS = {"a": 2, "a_c": 5, "a_d": 3, "b": 4}


@pytest.fixture
def crossed(tmp_path):
    for file in range(2):
        with h5py.File(tmp_path / f"{file}.h5", "w") as f:
            for number, (demo, rows) in enumerate(ROWS.items()):
                values = np.arange(2 * rows).reshape(-1, 2) + 100 * number + 1000 * file
                for kind in ("obs", "act", "b"):
                    f.create_dataset(
                        f"g/{demo}_{kind}",
                        data=values.astype("<>"[number % 2] + "i4"),
                        chunks=(2, 2),
                        compression="gzip",
                    )
    return [tmp_path / "0.h5", tmp_path / "1.h5"]


@pytest.mark.parametrize("window", [None, 2, "file"])
@pytest.mark.parametrize("way", ["paths", "index", "group", "twice"])
def test_matches_that_sort_differently_are_lined_up(tmp_path, crossed, way, window):
    paths = crossed * 2 if way == "twice" else crossed
    source, group = (h5fast.open(paths)["g"], "") if way == "group" else (paths, "g/")
    fields = {kind: f"{group}*_{kind}" for kind in ("obs", "act", "b")}
    options = {"window": window, "index": tmp_path / "all.h5idx" if way == "index" else None}
    for _ in range(2):
        data = h5fast.Dataset(source, fields, **options)
    alone = h5fast.Dataset(source, fields["obs"], **options)
    with counting() as spent:
        samples = [*data, *through_pickle(data)]
    assert spent["chunks_decoded"]
    for sample, expected in zip(samples, [*alone] * 2, strict=True):
        for values in sample.values():
            np.testing.assert_array_equal(values, expected)
    if window is None:
        for batch in h5fast.Loader(data, 5, shuffle="chunks"):
            np.testing.assert_array_equal(batch["act"], batch["obs"])


def test_lining_up_leaves_the_files_own_array_alone(crossed):
    file = h5fast.open(crossed)
    before = file["g/*_act"][:]
    h5fast.Dataset(file, ["g/*_obs", "g/*_act"])
    np.testing.assert_array_equal(file["g/*_act"][:], before)


def test_windows_keep_to_the_sources_of_a_repacked_file(tmp_path, crossed):
    h5fast.repack(crossed, tmp_path / "all.h5")
    data = h5fast.Dataset(tmp_path / "all.h5", ["g/*_obs", "g/*_act"], window=2)
    obs, act = data[:].values()
    np.testing.assert_array_equal(act, obs)
    assert sorted(obs.tolist()) == sorted(h5fast.Dataset(crossed, "g/*_obs", window=2)[:].tolist())


def test_fields_that_share_no_match_pair_by_position(tmp_path):
    datasets = {"x/a": (0, 1), "x/b": (1, 1), "y/c": (2, 1), "y/d": (3, 1), "z[m]": (4, 2)}
    path = write(tmp_path / "a.h5", datasets | {"z[s]": (5, 2)})
    data = h5fast.Dataset([path, path], ["x/*", "y/*", "z[m]", "z[s]"])
    assert pairs(data) == [(0, 2, 4, 5), (1, 3, 4, 5)] * 2


def test_a_dataset_without_rows_needs_a_partner_only_if_it_is_a_sample(tmp_path):
    datasets = {"0/obs": (0, 1), "0/act": (0, 1), "1/obs": (1, 0), "2/act": (2, 0)}
    path = write(tmp_path / "a.h5", datasets | {"3/obs": (3, 1), "3/act": (3, 1)})
    assert pairs(h5fast.Dataset(path, ["*/obs", "*/act"])) == [(0, 0), (3, 3)]
    with pytest.raises(ValueError, match="no partner for '/1/obs'"):
        h5fast.Dataset(path, ["*/obs", "*/act"], window="file")


def test_partners_of_different_lengths_are_named(tmp_path):
    datasets = {"0/obs": (0, 5), "0/act": (0, 4), "1/obs": (1, 4), "1/act": (1, 5), "2/obs": (2, 0)}
    with pytest.raises(ValueError, match="'/0/obs' has 5 rows and '/0/act' has 4"):
        h5fast.Dataset(write(tmp_path / "a.h5", datasets), ["*/obs", "*/act"])


def test_pairing_makes_no_python_call_for_each_dataset(tmp_path):
    def calls(demos):
        names = [f"{n}{end}" for n in range(demos) for end in ("_obs", "_act", "_c_obs", "_c_act")]
        file = h5fast.open(write(tmp_path / f"{demos}.h5", dict.fromkeys(names, (0, 1))))
        h5fast.Dataset(file, ["*_obs", "*_act"])
        events = []
        sys.setprofile(lambda frame, event, _: events.append(event))
        h5fast.Dataset(file, ["*_obs", "*_act"])
        sys.setprofile(None)
        return events.count("call")

    assert calls(100) < calls(2) + 50


@pytest.mark.parametrize("window", [None, "file"])
@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (("{}/obs/front_image", "{}/act"), ("*/obs/*_image", "*/act")),
        (("{}/left_a", "{}/right_b"), ("*/left_*", "*/right_*")),
    ],
)
def test_patterns_that_share_only_their_groups(tmp_path, names, patterns, window):
    def written(name, *demos):
        kinds = zip(names, demos, strict=True)
        return write(tmp_path / name, {k.format(n): (n, 2) for k, some in kinds for n in some})

    with pytest.raises(ValueError, match=r"for '1' in \S*gaps\.h5"):
        h5fast.Dataset(written("gaps.h5", (0, 1, 3), (0, 2, 3)), patterns, window=window)
    whole = h5fast.Dataset(written("whole.h5", (0, 1, 3), (0, 1, 3)), patterns)
    assert pairs(whole) == [(n, n) for n in (0, 0, 1, 1, 3, 3)]


def test_numbers_pair_with_or_without_padding(tmp_path):
    datasets = {name: (n, 1) for n in (0, 9, 10) for name in (f"img_{n}", f"label_{n:02}")}
    data = h5fast.Dataset(write(tmp_path / "a.h5", datasets), ["img_*", "label_*"])
    assert pairs(data) == [(0, 0), (9, 9), (10, 10)]
