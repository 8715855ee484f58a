"""A state is refused for other data whose files have the same sizes and first bytes."""

import json
import shutil

import h5py
import numpy as np
import pytest
from oracle import counting

import h5fast
from h5fast import Loader

ROWS = 2000


def write(path, number, kind="hdf5", marked=slice(None)):
    """Files differ only in the `marked` rows of `x`, which lie beyond their first 4 KiB."""
    columns = {"first": np.arange(ROWS), "x": np.arange(ROWS)}
    columns["x"][marked] += ROWS * number
    path.parent.mkdir(exist_ok=True)
    if kind == "hdf5":
        with h5py.File(path, "w") as f:
            f.update(columns)
    elif kind == "parquet":
        arrow, parquet = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])
        parquet.write_table(arrow.table(columns), path, compression=None, use_dictionary=False)
    else:
        pytest.importorskip("tables")
        frame = pytest.importorskip("pandas").DataFrame(columns)
        frame.to_hdf(path, key="frame", format=kind)
        # PyTables stamps the time into the first bytes.
        with open(path, "r+b") as file:
            file.write(min(path.parent.iterdir()).read_bytes()[:4096])
    return path


def loader(paths, kind="hdf5", **options):
    source = paths if kind == "hdf5" else h5fast.Frame(paths)
    return Loader(h5fast.Dataset(source, "x", **options), 100)


def resumes(state, resumed):
    try:
        resumed.load_state_dict(json.loads(json.dumps(state)))
    except ValueError as error:
        assert "other data" in str(error)
        return False
    return True


@pytest.mark.parametrize("kind", ["hdf5", "parquet", "fixed", "table"])
def test_other_files_and_another_order_are_refused_but_copies_are_not(tmp_path, kind):
    a, b, c = (write(tmp_path / f"old/{n}", n, kind, slice(600, None)) for n in range(3))
    state = loader([a, b], kind).state_dict()
    for others in ([b, a], [a, c]):
        assert loader(others, kind).state_dict()["fingerprint"] == state["fingerprint"]
        assert not resumes(state, loader(others, kind))
    assert not resumes(loader([a], kind).state_dict(), loader([c], kind))
    copies = [shutil.copy(a, tmp_path / b.name), shutil.copy(b, tmp_path / a.name)]
    assert loader(copies, kind).state_dict() == state


@pytest.mark.parametrize("kind", ["hdf5", "parquet"])
def test_two_swapped_files_among_many_are_noticed_by_their_names(tmp_path, kind):
    paths = [write(tmp_path / f"old/{n}", n, kind) for n in range(50)]
    state = loader(paths, kind).state_dict()
    swapped = [paths[0], paths[2], paths[1], *paths[3:]]
    assert loader(swapped, kind).state_dict()["probes"] == state["probes"]
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(ValueError, match=r"same names.*another order"):
        loader([moved / path.name for path in swapped], kind).load_state_dict(state)
    assert resumes(state, loader([moved / path.name for path in paths], kind))
    renamed = [(moved / path.name).rename(moved / f"to-{99 - int(path.name)}") for path in paths]
    assert resumes(state, loader(renamed, kind))


@pytest.mark.parametrize("kind", ["hdf5", "parquet", "concatenated", "virtual"])
def test_regenerated_shard_among_many_is_rejected(tmp_path, kind):
    file_kind = "parquet" if kind == "parquet" else "hdf5"

    def create_loader():
        if kind == "virtual":
            return loader(tmp_path / "virtual.h5")
        if kind != "concatenated":
            return loader(paths, kind)
        concatenate = pytest.importorskip("torch.utils.data").ConcatDataset
        return Loader(concatenate([h5fast.Dataset(path, "x") for path in paths]), 100)

    paths = [write(tmp_path / f"{n}", n, file_kind) for n in range(40)]
    layout = h5py.VirtualLayout((40 * ROWS,), "i8")
    for index, path in enumerate(paths):
        layout[index * ROWS : (index + 1) * ROWS] = h5py.VirtualSource(str(path), "x", (ROWS,))
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    state = create_loader().state_dict()
    write(paths[2], 2, file_kind)
    assert resumes(state, create_loader())
    write(paths[4], 41, file_kind)
    changed = create_loader().state_dict()
    assert [key for key in state if state[key] != changed[key]] == ["files"]
    assert not resumes(state, create_loader())


def test_few_files_that_the_probes_cannot_tell_apart_are_told_by_their_names(tmp_path):
    a, b = (write(tmp_path / f"{n}.h5", n, marked=-1) for n in range(2))
    assert loader([a, b]).state_dict()["probes"] == loader([b, a]).state_dict()["probes"]
    assert not resumes(loader([a, b]).state_dict(), loader([b, a]))


def test_a_state_reads_a_few_files_and_only_once(tmp_path):
    paths = [write(tmp_path / f"{n}.h5", n) for n in range(100)]
    indexed = loader(paths, index=tmp_path / "all.h5idx")
    with counting() as first:
        state = indexed.state_dict()
    with counting() as second:
        indexed.state_dict()
    assert (first["jobs"], second["jobs"]) == (16, 0)
    assert state == loader(paths).state_dict()


def test_large_chunks_are_probed_at_fewer_places(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as f:
        f.create_dataset("x", (64, 1 << 20), "u1", chunks=(16, 1 << 20), compression="gzip")
    assert len(loader(tmp_path / "a.h5").state_dict()["probes"]) == 4


def test_a_damaged_chunk_neither_fails_a_state_nor_makes_other_data(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as f:
        x = f.create_dataset("x", data=np.arange(16_000), chunks=(1000,), compression="gzip")
        offset = x.id.get_chunk_info(8).byte_offset
    damaged = bytearray((tmp_path / "a.h5").read_bytes())
    damaged[offset + 50] ^= 0xFF
    (tmp_path / "b.h5").write_bytes(damaged)
    sound, broken = loader(tmp_path / "a.h5"), loader(tmp_path / "b.h5")
    assert None in broken.state_dict()["probes"]
    assert resumes(broken.state_dict(), sound)
    assert resumes(sound.state_dict(), broken)


@pytest.mark.parametrize("window", [None, "file"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (h5py.string_dtype(), str),
        (h5py.vlen_dtype("i4"), lambda n: np.arange(n, n + 3, dtype="i4")),
        (np.dtype([("a", "i1"), ("b", ">f8")], align=True), lambda n: (0, n)),
        (np.dtype("g"), float),
    ],
)
def test_values_of_any_type_are_told_apart_and_recognised(tmp_path, dtype, value, window):
    def state(name, number):
        with h5py.File(tmp_path / name, "w") as f:
            x = f.create_dataset("x", (3,), dtype)
            for row in range(3):
                x[row] = value(number)
        return loader(tmp_path / name, window=window).state_dict()["probes"]

    assert state("a.h5", 1) == state("b.h5", 1) != state("c.h5", 2)
