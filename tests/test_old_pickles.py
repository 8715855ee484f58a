"""Handles that a release pickled, as into a checkpoint, give what they gave then.

Those without a version were made once with the oldest dependencies, and once with newer ones.
"""

import copy
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from make_pickles import contents
from oracle import private_names, through_pickle

import h5fast
from h5fast._base import old_pickles, pickles
from h5fast.training._samples import closures

FIXTURES = Path(__file__).parent / "fixtures"
CASES = {
    (folder, kind, name): expected
    for folder in ("pickles_v0", "pickles_v0_oldest", "pickles_v1", "pickles_v2", "pickles_v3")
    for kind, named in json.loads((FIXTURES / folder / "contents.json").read_text()).items()
    for name, expected in named.items()
}


@pytest.mark.parametrize(("folder", "kind", "name"), CASES)
@pytest.mark.linux("/proc/self/cwd, which the paths in these pickles name")
def test_an_old_pickle(tmp_path, monkeypatch, folder, kind, name):
    monkeypatch.chdir(shutil.copytree(FIXTURES / folder, tmp_path / "files"))
    # git does not keep modification times.
    for file, mtime in json.loads(Path("mtimes.json").read_text()).items():
        os.utime(file, ns=(mtime, mtime))
    old = pickle.loads(Path(f"{kind}.pickle").read_bytes())[name]
    new = pickle.dumps(pickle.loads(old))
    assert not private_names(new)
    for pickled in (old, new):
        assert contents(kind, pickle.loads(pickled)) == CASES[folder, kind, name]


@pytest.mark.parametrize("argument", ["sample", "transform", "method", "class"])
def test_closure_from_older_python_loads_and_raises_when_called(argument):
    dataset = pickle.loads((FIXTURES / "closures_python312.pickle").read_bytes())[argument]
    for loaded in (dataset, through_pickle(dataset)):
        assert len(loaded) == 4
        with pytest.raises(
            RuntimeError, match=r"<locals>.*' was pickled as bytecode of Python 3\.13"
        ):
            loaded[0]


def test_version_3_closure_and_signed_url():
    handles = pickle.loads((FIXTURES / "pickles_v3" / "unusable.pickle").read_bytes())
    with pytest.raises(PermissionError, match=r"loaded from a pickle.*the URL's query"):
        handles["signed"][...]
    if handles["python"] == sys.version_info[:2]:
        assert handles["closure"][3] == -3
    else:
        with pytest.raises(RuntimeError, match="was pickled as bytecode of Python"):
            handles["closure"][3]


class WithSetState(h5fast.Dataset):
    def __setstate__(self, state):
        vars(self).update(state)


def test_every_kind_and_every_old_name_leads_somewhere():
    for kind, home in pickles.KINDS.items():
        definition = pickles.definition_of(kind)
        assert (definition.__module__, definition.__name__) == (home, kind)
    for module, names in old_pickles.MOVED.items():
        for name, kind in names.items():
            found = pickle.loads(f"ch5fast.{module}\n{name}\n.".encode())
            assert found is pickles.definition_of(kind)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_any_protocol_keeps_what_handles_share(protocol):
    file = h5fast.open(FIXTURES / "pickles_v0" / "0.h5")
    first, second = pickle.loads(pickle.dumps([file["x"], file["x"]], protocol))
    assert first._store is second._store
    assert np.array_equal(first[...], file["x"][...])


class WithHooks(h5fast.Dataset):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "log"}

    def __setstate__(self, state):
        vars(self).update(state, log="opened again")


def test_a_subclass_keeps_its_own_way_of_pickling():
    dataset = WithHooks(FIXTURES / "pickles_v0" / "0.h5", "id")
    dataset.log = lambda: None
    pickled = pickle.dumps(dataset)
    assert not private_names(pickled)
    assert (pickle.loads(pickled).log, pickle.loads(pickled)[3]) == ("opened again", 3)


class WithSlots(h5fast.Dataset):
    __slots__ = ["scale"]


def test_subclass_with_slots_survives_pickling():
    dataset = WithSlots(FIXTURES / "pickles_v0" / "0.h5", "id")
    dataset.scale = 2
    loaded = through_pickle(dataset)
    assert (loaded.scale, loaded[3]) == (2, 3)


def create_closure_dataset(dataset_type, argument):
    if argument == "sample":
        dataset = dataset_type.from_function(lambda index: -index, 4)
    else:
        dataset = dataset_type(FIXTURES / "pickles_v0" / "0.h5", "id", transform=lambda x: -x)
    dataset.scale = 2
    return dataset


@pytest.mark.parametrize("argument", ["sample", "transform"])
@pytest.mark.parametrize("dataset_type", [h5fast.Dataset, WithSetState, WithSlots])
def test_closure_runs_only_on_python_version_that_pickled_it(monkeypatch, dataset_type, argument):
    dataset = create_closure_dataset(dataset_type, argument)
    assert through_pickle(dataset)[3] == copy.copy(dataset)[3] == copy.deepcopy(dataset)[3] == -3
    pickled = pickle.dumps(dataset)
    with monkeypatch.context() as patch:
        patch.setattr(closures, "PYTHON_VERSION", "3.99")
        loaded = pickle.loads(pickled)
        with pytest.raises(RuntimeError, match=r"<lambda>.* which Python 3\.99 cannot run"):
            loaded[3]
        pickled = pickle.dumps(loaded)
    assert pickle.loads(pickled)[3] == -3


@pytest.mark.parametrize("argument", ["sample", "transform"])
@pytest.mark.parametrize("dataset_type", [h5fast.Dataset, WithSetState, WithSlots])
def test_opcode_check_applies_only_to_version_2(monkeypatch, dataset_type, argument):
    dataset = create_closure_dataset(dataset_type, argument)
    version_3 = pickle.dumps(dataset)
    monkeypatch.setattr(pickles, "VERSION", 2)
    version_2 = pickle.dumps(dataset)
    monkeypatch.undo()
    loaded = pickle.loads(version_2)
    assert (loaded[3], vars(loaded).keys()) == (-3, vars(dataset).keys())
    monkeypatch.setattr(closures, "_OLD_FIRST_OPCODES", frozenset(range(256)))
    assert pickle.loads(version_3)[3] == -3
    with pytest.raises(RuntimeError, match=r"bytecode of Python 3\.13 or older"):
        pickle.loads(version_2)[3]


def test_a_later_format_is_named(monkeypatch):
    file = h5fast.open(FIXTURES / "pickles_v0" / "0.h5")
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "VERSION", pickles.VERSION + 1)
        pickled = pickle.dumps(file)
    with pytest.raises(pickle.UnpicklingError, match="upgrade h5fast"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    "old", ["_read.read", "_file.open", "_threads.set_threads", "_catalog.build_index"]
)
def test_a_function_that_was_pickled_by_its_private_name(old):
    module, name = old.split(".")
    assert pickle.loads(f"ch5fast.{module}\n{name}\n.".encode()) is getattr(h5fast, name)


def test_functions_attributes_and_reports_name_nothing_private():
    path = FIXTURES / "pickles_v0" / "0.h5"
    for package in (h5fast, h5fast.tools):
        assert not private_names(pickle.dumps([getattr(package, each) for each in package.__all__]))
    for report in (h5fast.explain(path, "x"), h5fast.verify(path), h5fast.tools.explain_file(path)):
        assert str(through_pickle(report)) == str(report)
    assert through_pickle(h5fast.open(path)["x"].attrs) == {"units": "mV"}
    assert pickle.loads(b"ch5fast._attributes\nAttributes\n.") is type(h5fast.open(path).attrs)
