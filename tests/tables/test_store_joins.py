"""Several stores as one frame, with pandas.concat as the oracle."""

import numpy as np
import pandas as pd
import pytest
from table_oracle import assert_reads_like, assert_same

import h5fast

pytestmark = pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")


def shard(start, stop, word="a"):
    rows = np.arange(start, stop)
    times = pd.date_range("2024", periods=100, freq="s", tz="Europe/Paris", name="time")
    columns = {"x": rows * 0.5, "n": rows, "y": rows * 2.0, "s": [f"{word}{i}" for i in rows]}
    return pd.DataFrame(columns, times[start:stop]).astype({"s": "str"})


def save(folder, frames, **options):
    for number, frame in enumerate(frames):
        frame.to_hdf(folder / f"part-{number}.h5", key="a", **options)
    return folder / "part-*.h5"


def test_shards_may_differ_in_all_but_their_columns(tmp_path):
    frames = [shard(0, 7), shard(7, 30, "a longer word"), shard(30, 41, "é"), shard(41, 60)]
    frames[0].to_hdf(tmp_path / "1.h5", key="a", format="table")
    frames[1].to_hdf(tmp_path / "2.h5", key="b", format="table", complevel=3, data_columns=["y"])
    frames[2].to_hdf(tmp_path / "10.h5", key="c", format="table", encoding="latin-1")
    frames[3][["s", "y", "n", "x"]].to_hdf(tmp_path / "11.h5", key="d", format="fixed")
    assert_reads_like(pd.concat(frames), tmp_path / "*.h5")


@pytest.mark.parametrize("layout", ["fixed", "table"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_empty_shards_add_nothing(tmp_path, layout):
    frames = [pd.DataFrame(), shard(0, 5), shard(5, 5), shard(5, 9), pd.DataFrame()]
    assert_reads_like(pd.concat(frames[1:4:2]), save(tmp_path, frames, format=layout), "a")


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_series_and_multiindexes_join(tmp_path, layout):
    frames = [shard(0, 9).set_index(["s", "n"])["x"], shard(4, 20, "b").set_index(["s", "n"])["x"]]
    assert_reads_like(pd.concat(frames), save(tmp_path, frames, format=layout))


def test_pickled_objects_join(tmp_path):
    frames = [pd.DataFrame({"o": ["a", "b"]}, dtype=object), pd.DataFrame({"o": [1, "c"]}, [2, 3])]
    assert_reads_like(pd.concat(frames), save(tmp_path, frames))


def test_categories_are_united(tmp_path):
    columns = [pd.Categorical(["b", None, "c"]), pd.Categorical(["a", "c"])]
    paths = save(tmp_path, [pd.DataFrame({"c": column}) for column in columns], format="table")
    expected = pd.DataFrame({"c": pd.api.types.union_categoricals(columns)}, [0, 1, 2, 0, 1])
    assert_reads_like(expected, paths)


def test_a_list_keeps_its_order_and_its_repeats(tmp_path):
    frames = [shard(0, 5), shard(5, 9)]
    save(tmp_path, frames, format="table")
    paths = [tmp_path / f"part-{number}.h5" for number in (1, 0, 1)]
    assert_same(h5fast.read_frame(paths), pd.concat([frames[1], frames[0], frames[1]]))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (shard(5, 9).drop(columns="y"), r"columns \['y'\]"),
        (shard(5, 9).astype({"x": "float32"}), "'x' is float64 in the first and float32"),
        (shard(5, 9).tz_convert("UTC"), "index is .*Paris.* in the first and .*UTC"),
        (shard(5, 9).set_index([[1] * 4, [2] * 4]), "number of levels"),
        (shard(5, 9)["x"], "Series"),
    ],
)
def test_shards_that_disagree_are_named(tmp_path, other, cause):
    paths = save(tmp_path, [shard(0, 2), shard(2, 5), other], format="table")
    with pytest.raises(ValueError, match=rf"part-0\.h5.*part-2\.h5.*{cause}"):
        h5fast.Frame(paths)


def test_a_shard_without_the_key_is_named(tmp_path):
    paths = save(tmp_path, [shard(0, 2)])
    shard(2, 4).to_hdf(tmp_path / "part-1.h5", key="other")
    with pytest.raises(KeyError, match=r"part-1\.h5.*'/other'"):
        h5fast.Frame(paths, "a")
