import numpy as np
import pytest

import h5fast

pandas = pytest.importorskip("pandas")
tables = pytest.importorskip("tables")
FRAME = pandas.DataFrame({"a": np.arange(3000.0), "b": ["x", "long"] * 1500})


@pytest.fixture
def store(tmp_path):
    path = tmp_path / "a.h5"
    FRAME.to_hdf(path, key="fixed", complevel=1, complib="blosc")
    FRAME.to_hdf(path, key="table", format="table", data_columns=["a"], complevel=1)
    return path


@pytest.mark.parametrize("options", [{}, {"chunks": (7,), "compression": "none"}])
def test_pandas_reads_and_queries_its_repacked_store(store, tmp_path, options):
    with pytest.warns(UserWarning, match="'/table/table', keep their chunk shapes"):
        copy = h5fast.repack(store, tmp_path / "b.h5", **options).path
    for form in "fixed", "table":
        pandas.testing.assert_frame_equal(pandas.read_hdf(copy, form), FRAME)
    for where in "a > 2997", "index < 5", "a >= 1000 & a < 2100":
        found = pandas.read_hdf(copy, "table", where=where)
        pandas.testing.assert_frame_equal(found, FRAME.query(where))


@pytest.mark.filterwarnings("ignore:indexed PyTables")
def test_an_index_with_a_full_slice_still_finds_every_row(tmp_path):
    values = np.random.default_rng(0).permutation(300_000)
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        index = file.create_table("/", "t", np.rec.fromarrays([values], names="a")).cols.a
        index.create_index()
        assert index.index.nslices
    with tables.open_file(h5fast.repack(tmp_path / "a.h5", tmp_path / "b.h5").path) as file:
        assert file.root.t.will_query_use_indexing("a < 50")
        assert np.array_equal(file.root.t.get_where_list("a < 50"), np.flatnonzero(values < 50))
    with pytest.raises(ValueError, match="PyTables index"):
        h5fast.repack([tmp_path / "a.h5"] * 2, tmp_path / "c.h5")


def test_a_filter_that_pandas_lacks_is_announced(store, tmp_path):
    with pytest.warns(UserWarning, match="plugin to read zstd"):
        h5fast.repack(store, tmp_path / "b.h5", "keep", "zstd")
    pandas.testing.assert_frame_equal(h5fast.read_frame(tmp_path / "b.h5", "table"), FRAME)


def test_the_overview_gives_no_reason_for_empty_datasets(store):
    overview = h5fast.tools.explain_file(store)
    assert any(each.reason and not each.nbytes for each in overview.datasets)
    assert "holds no values" not in str(overview)


@pytest.mark.parametrize("index", [True, False])
def test_a_repack_is_proposed_only_if_it_can_change_the_chunks(tmp_path, index):
    FRAME.to_hdf(tmp_path / "a.h5", key="t", format="table", complevel=1, index=index)
    assert bool(h5fast.explain(tmp_path / "a.h5", "t/table").command) == (not index)
