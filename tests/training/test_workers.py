"""Workers change nothing about the batches, and leave nothing behind."""

import collections
import gc
import multiprocessing
import os
import pickle
import resource
import signal
import subprocess
import sys
import textwrap
import time
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pytest
import shards
from shards import eventually, flat, ids

import h5fast
from h5fast import Loader
from h5fast.training._feed import crew, shared_memory
from h5fast.training._feed.messages import pack, unpack

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return shards.write(tmp_path_factory.mktemp("rows"), [70, 50], chunk=10, width=300)


@pytest.fixture
def data(paths):
    return h5fast.Dataset(paths, ["id", "x"], transform=lambda s: {**s, "pid": os.getpid()})


def pids(batches):
    return set(flat(batch["pid"].tolist() for batch in batches))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif hasattr(ours, "is_cpu"):
        sys.modules["torch"].testing.assert_close(ours, theirs, rtol=0, atol=0)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def of_every_kind(sample):
    number, x = int(sample["id"]), sample["x"]
    return {
        "strided": x[::-2],
        "nested": Pair((number, number / 2), {"text": f"n{number}", "raw": b"\0" * number}),
        "uneven": x[: number % 7],
        "odd types": [x.astype(">f8"), np.array([number], "M8[s]"), np.zeros(2, "i1,f8")],
        "empty": np.zeros((0, 3)),
        "drawn": h5fast.rng().random(2),
    }


@pytest.mark.filterwarnings("ignore:batch.* is an array in some")
@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("shuffle", [False, True, "chunks"])
def test_batches_and_states_are_the_same_for_any_number_of_workers(paths, shuffle, collate):
    data = h5fast.Dataset(paths, ["id", "x"], transform=of_every_kind)

    def run(workers):
        loader = Loader(data, 16, shuffle=shuffle, workers=workers, collate=collate)
        return [(batch, loader.state_dict()["unread"]) for _ in range(2) for batch in loader]

    expected = run(0)
    for workers in 1, 3:
        assert_same(run(workers), expected)


def test_tensors_of_any_kind_come_back(paths):
    torch = pytest.importorskip("torch")

    def collate(samples):
        x = torch.from_numpy(np.stack(samples))
        return [x.bfloat16(), x.T, x[:1, 0], x[0, 0], x[:0], x > 50, (x * 1j).conj(), x.to_sparse()]

    data = h5fast.Dataset(paths, "x")
    assert_same(*(list(Loader(data, 50, collate=collate, workers=n)) for n in (2, 0)))


def test_arrays_are_not_pickled_nor_copied_if_they_are_shared_already():
    torch = pytest.importorskip("torch")
    blocks = shared_memory.Blocks(shared_memory.Arena())
    shared = blocks.allocate((500, 40), np.dtype("f4"))
    shared[:] = np.arange(40)
    value = [shared, torch.from_numpy(shared), np.ones((500, 40))[:, ::2], torch.ones(9000)]
    message, _kept = pack(value, blocks.arena, blocks.take)
    assert len(message.structure) < 1000
    received = unpack(message, lambda offset, size: blocks.view(offset, size, None))
    assert_same(received, value)
    assert received[0].ctypes.data == received[1].data_ptr() == shared.ctypes.data


def test_all_user_code_runs_in_persistent_workers(paths):
    def note(values):
        return [*values, os.getpid()]

    class Foreign:
        def __len__(self):
            return 120

        def __getitem__(self, index):
            return note([])

    function = h5fast.Dataset.from_function(lambda i: note([]), 120, transform=note)
    for dataset in function, Foreign():
        options = {"workers": 2, "persistent_workers": True}
        loader = Loader(dataset, 4, collate=lambda samples: note(flat(samples)), **options)
        seen = {pid for _ in range(3) for batch in loader for pid in batch}
        assert len(seen) == 2 and os.getpid() not in seen
        del loader
        assert not any(map(is_running, seen))


@pytest.mark.parametrize("ending", ["last batch", "break", "close", "error"])
def test_workers_end_with_the_pass(data, ending):
    loader = Loader(data, 20, workers=2)
    iterator = iter(loader)
    worker_pids = pids(islice(iterator, len(loader) if ending == "last batch" else 2))
    if ending == "close":
        iterator.close()
    elif ending == "break":
        del iterator
    elif ending == "error":
        iterator._state._feed.take = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError) as error_info:
            next(iterator)
        del iterator
        assert error_info.tb is not None
    assert len(worker_pids) == 2 and not any(map(is_running, worker_pids))


def test_abandoned_pass_lets_workers_release_their_locks():
    lock = multiprocessing.get_context("fork").Lock()

    def sample(index):
        with lock:
            time.sleep(0.01)
        return index

    next(iter(Loader(h5fast.Dataset.from_function(sample, 20), 1, workers=2)))
    assert lock.acquire(block=False)


def test_memory_is_used_again_only_once_its_batch_is_dropped(data):
    loader = Loader(data, 4, shuffle=True, workers=2, persistent_workers=True)
    kept = [batch for _ in range(2) for batch in loader]
    addresses = {batch["x"].ctypes.data for _ in range(5) for batch in loader}
    assert len(addresses) < 30
    del loader
    assert sorted(flat(ids(kept))) == sorted([*range(120)] * 2)


def test_labels_that_are_kept_do_not_keep_their_batches(data):
    loader = Loader(data, 2, workers=2)
    labels, addresses = zip(*((b["id"], b["x"].ctypes.data) for b in loader), strict=True)
    assert flat(labels) == list(range(120)) and len(set(addresses)) < 30


def test_a_mapping_from_collate_keeps_its_type_on_a_device():
    torch = pytest.importorskip("torch")
    loader = Loader(
        range(2), 2, device="cpu", collate=lambda s: collections.UserDict(x=np.array(s))
    )
    (batch,) = loader
    assert type(batch) is collections.UserDict and torch.equal(batch["x"], torch.arange(2))


def test_a_worker_may_keep_its_samples_and_its_batches(paths):
    kept = []

    def keeping(sample):
        kept.append((int(sample["id"]), sample["x"]))
        return {**sample, "sound": all(x[0] == 10 * number for number, x in kept)}

    dataset = h5fast.Dataset(paths, ["id", "x"], transform=keeping)
    loader = Loader(dataset, 8, workers=1, persistent_workers=True)
    assert all(batch["sound"].all() for _ in range(3) for batch in loader)


@pytest.mark.linux("MADV_REMOVE")
def test_blocks_that_are_no_longer_wanted_give_their_pages_back(monkeypatch):
    monkeypatch.setattr(shared_memory, "_PATIENCE", 4)
    blocks = shared_memory.Blocks(shared_memory.Arena())
    large, kept = blocks.take(10**6), blocks.take(10**6)
    large[:] = kept[:] = 1
    witnesses = [blocks.arena.window(blocks.arena.offset_of(x), 10**6) for x in (large, kept)]
    del large
    for _ in range(9):
        blocks.take(1)
    blocks.close()
    assert [x.max() for x in witnesses] == [0, 1]
    del kept
    assert not witnesses[1].any()


def test_each_chunk_is_decoded_once_however_many_workers_there_are(data):
    h5fast.set_cache(0)
    try:
        loader = Loader(data, 4, shuffle="chunks", workers=3, prefetch=0)
        assert shards.counted("chunks_decoded", lambda: list(loader)) == 2 * 12
        assert loader._resources.meter._workers_counts == [0, 0, 0]
    finally:
        h5fast.set_cache(None)


def test_workers_read_for_themselves_where_batches_share_no_chunks(tmp_path):
    loader = Loader(shards.dataset(tmp_path, [40], transform=dict), 4, shuffle=True, workers=2)
    assert shards.counted("jobs", lambda: ids(loader)) == 0


def test_parquet_is_read_once_for_all_the_workers(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"id": np.arange(90), "text": [f"t{i}" for i in range(90)]}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", row_group_size=30)
    data = h5fast.Dataset(path, list(columns), transform=dict)
    expected = list(Loader(data, 7, shuffle="chunks"))
    parent, field = os.getpid(), type(data._reader.fields[0])
    with pytest.MonkeyPatch.context() as patch:
        gather = field.gather
        patch.setattr(field, "gather", lambda *a: gather(*a) if os.getpid() == parent else 1 / 0)
        assert_same(list(Loader(data, 7, shuffle="chunks", workers=2)), expected)


def test_workers_that_read_for_themselves_fill_one_cache(tmp_path):
    x = h5fast.open(shards.write(tmp_path, [120], chunk=10, width=300))["x"]
    x[...]
    data = h5fast.Dataset.from_function(lambda i: x.lazy[i], 120)
    loader = Loader(data, 4, workers=3, prefetch=0)
    list(loader)
    h5fast.set_cache(64 << 20)
    try:
        assert len(list(loader)) == 30
        assert shards.counted("chunks_decoded", lambda: data[:]) == 0
    finally:
        h5fast.set_cache(None)


def test_workers_start_again_when_the_dataset_is_changed(paths):
    class Scaled(h5fast.Dataset):
        scale = 1

        def __getitem__(self, index):
            return super().__getitem__(index) * self.scale

    data = Scaled(paths, "id")
    loader = Loader(data, 50, workers=2)
    assert flat(loader) == list(range(120))
    data.scale = 2
    assert flat(loader) == list(range(0, 240, 2))
    data.transform = np.negative
    assert flat(loader) == list(range(0, -240, -2))
    loader.collate = len
    assert list(loader) == [50, 50, 20]


def test_abandoned_and_concurrent_passes_share_persistent_workers(data):
    loader = Loader(data, 8, workers=2, persistent_workers=True)
    worker_pids = set()
    for _ in range(10):
        loader.set_epoch(0)
        worker_pids |= pids(islice(loader, 3))
    loader.set_epoch(0)
    left, right = zip(*zip(loader, loader, strict=True), strict=True)
    assert ids(left) == ids(right) == ids(Loader(data, 8))
    assert len(worker_pids | pids(left)) == 2


def test_a_running_loader_pickles(paths):
    loader = Loader(h5fast.Dataset(paths, ["id", "x"], transform=dict), 8, shuffle=True, workers=2)
    list(loader)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader)


class Fussy(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.steps = (step for step in ())  # Dask teaches pickle to rebuild any other exception.


@pytest.mark.parametrize(
    ("error", "kind"),
    [(KeyError("k"), KeyError), (Fussy(code=7), RuntimeError), (TimeoutError("t"), TimeoutError)],
)
def test_an_error_arrives_with_its_traceback(error, kind):
    def sample_that_fails(index):
        if index == 5:
            raise error
        return index

    batches = iter(Loader(h5fast.Dataset.from_function(sample_that_fails, 8), 2, workers=2))
    assert flat(islice(batches, 2)) == [0, 1, 2, 3]
    with pytest.raises(kind, match=f"(?s){error}.*in sample_that_fails"):
        next(batches)
    assert flat(batches) == [6, 7]


def test_a_batch_that_cannot_be_pickled_is_an_error_of_its_own(data):
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        next(iter(Loader(data, 2, workers=1, collate=lambda samples: (s for s in samples))))


@pytest.mark.parametrize(
    ("die", "words"),
    [(lambda: signal.raise_signal(signal.SIGKILL), "killed by signal 9"),
     (lambda: os._exit(3), "exited with status 3")],
)  # fmt: skip
def test_batch_that_always_kills_its_worker_is_the_only_one_omitted(die, words):
    data = h5fast.Dataset.from_function(lambda i: die() if i == 5 else i, 12)
    samples, errors = collect_samples_and_errors(Loader(data, 2, workers=2, errors="skip"))
    assert samples == [0, 1, 2, 3, *range(6, 12)]
    assert len(errors) >= 2 and all(words in str(error) for error in errors)
    assert "Batch 2 has failed twice" in errors[-1].__notes__[0]


def collect_samples_and_errors(loader):
    samples, errors, iterator = [], [], iter(loader)
    while True:
        try:
            samples += next(iterator).tolist()
        except StopIteration:
            return samples, errors
        except RuntimeError as error:
            errors.append(error)


@pytest.mark.parametrize("persistent_workers", [False, True])
@pytest.mark.parametrize("killed_index", [0, 5, 11])
def test_batch_of_killed_worker_is_retried(tmp_path, killed_index, persistent_workers):
    def sample(index):
        if index == killed_index and not (marker := tmp_path / "killed").exists():
            marker.touch()
            signal.raise_signal(signal.SIGKILL)
        return index

    data = h5fast.Dataset.from_function(sample, 12)
    loader = Loader(data, 2, workers=2, persistent_workers=persistent_workers)
    samples, (error,) = collect_samples_and_errors(loader)
    assert samples == flat(loader) == list(range(12))
    assert "killed by signal 9" in str(error)


def test_persistent_worker_killed_between_passes_is_replaced(data):
    loader = Loader(data, 20, workers=2, persistent_workers=True)
    os.kill(pid := min(pids(loader)), signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert flat(ids(loader)) == list(range(120))


def test_a_death_is_noticed_while_the_loop_waits_for_another_worker(monkeypatch):
    monkeypatch.setattr(crew, "_CLOSING_SECONDS", 0)
    monkeypatch.setattr(crew, "_ROLL_CALL_SECONDS", 0)
    data = h5fast.Dataset.from_function(lambda i: os._exit(1) if i else time.sleep(600), 2)
    with pytest.raises(RuntimeError, match="a worker of the Loader"):
        list(Loader(data, 1, workers=2))


@pytest.mark.parametrize(
    "ending", ["interrupt", "kill", "exit", pytest.param("stuck", marks=pytest.mark.linux("prctl"))]
)
def test_nothing_is_left_behind(ending):
    code = """
        import ctypes, os, signal, sys, time, h5fast

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it
        h5fast.Loader
        sys.modules["h5fast.training._feed.crew"]._CLOSING_SECONDS = 0

        def sample(index):
            os.write(1, b"%d\\n" % os.getpid())
            sleep = ctypes.PyDLL(None).sleep if sys.argv[1] == "stuck" else time.sleep
            sleep(100 * bool(index))
            return index

        batches = iter(h5fast.Loader(h5fast.Dataset.from_function(sample, 9), 1, workers=2))
        next(batches)
        sys.stdin.read() if sys.argv[1] == "exit" else next(batches)
    """
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", textwrap.dedent(code), ending]
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as parent:
        workers = {int(parent.stdout.readline()) for _ in range(3)}
        if ending == "interrupt":
            os.killpg(parent.pid, signal.SIGINT)
        elif ending != "exit":
            parent.kill()
        complaints = parent.communicate(timeout=60)[1]
    assert complaints.count("Traceback") == (ending == "interrupt")
    assert len(workers) == 2 and eventually(lambda: not any(map(is_running, workers)))


def test_signals_are_the_parents_business_and_an_interrupt_loses_no_batch(tmp_path):
    class Preempted(Exception):
        pass

    def handler(*_):
        raise Preempted

    def sample(index):
        if index == 3 and not (sent := tmp_path / "sent").exists():
            sent.touch()
            signal.raise_signal(signal.SIGUSR1)
            eventually((tmp_path / "waiting").exists)
            time.sleep(0.1)
            os.kill(os.getppid(), signal.SIGUSR1)
            eventually((tmp_path / "caught").exists)
        return index

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        batches = iter(Loader(h5fast.Dataset.from_function(sample, 6), 1, workers=1))
        assert flat(islice(batches, 3)) == [0, 1, 2]
        with pytest.raises(Preempted):
            (tmp_path / "waiting").touch()
            next(batches)
        (tmp_path / "caught").touch()
        assert flat(batches) == [3, 4, 5]
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.linux("/proc")
def test_shared_memory_has_no_name_and_goes_with_its_last_batch(data):
    def arenas():
        return [
            line for line in Path("/proc/self/maps").read_text().splitlines() if "batches" in line
        ]

    gc.collect()
    before, descriptors = arenas(), len(os.listdir("/dev/fd"))
    loader = Loader(data, 30, workers=2)
    batches = [collections.deque(loader, 1) for _ in range(10)]
    segments = set(arenas()) - set(before)
    assert 1 <= len(segments) <= 10 and all("/memfd:" in line for line in segments)
    for line in segments:
        start, stop = (int(address, 16) for address in line.split()[0].split("-"))
        assert stop - start <= 2 << 20
    assert len(os.listdir("/dev/fd")) <= descriptors + 8
    del batches
    assert eventually(lambda: not segments & set(arenas()))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("step", [3, 59])
def test_forked_child_keeps_batch_that_parent_dropped(data, step):
    iterator = iter(Loader(data, 2, workers=2))
    batch = next(islice(iterator, step, None))
    reader, writer = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        reader.poll(60)
        os._exit(not np.array_equal(batch["x"], shards.rows_of([2 * step, 2 * step + 1], 300)))
    del batch
    collections.deque(iterator, 0)
    writer.send(None)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_inherited_block_is_reused_after_child_exits():
    blocks = shared_memory.Blocks(shared_memory.Arena())
    block = blocks.take(1)
    address = block.ctypes.data
    reader, writer = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        os._exit(not reader.poll(60))
    del block
    other_block = blocks.take(1)
    writer.send(None)
    os.waitpid(child, 0)
    assert other_block.ctypes.data != address == blocks.take(1).ctypes.data


def test_blocks_of_any_size_do_not_overlap():
    blocks = shared_memory.Blocks(shared_memory.Arena())
    arrays = [blocks.take(size) for size in (700_000, 700_000, 5_000_000, 1, 1 << 20, 3_000_000)]
    for value, array in enumerate(arrays):
        array[:] = value
    for value, array in enumerate(arrays):
        assert (blocks.arena.window(blocks.arena.offset_of(array), len(array)) == value).all()


@pytest.mark.linux("memfd_create")
def test_shared_memory_raises_os_error_without_free_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files"):
            shared_memory.Arena()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_fork_warning_is_suppressed_only_for_workers(paths):
    code = """
        import os, sys, threading, warnings, h5fast

        threading.Thread(target=threading.Event().wait, daemon=True).start()
        data = h5fast.Dataset(sys.argv[1:], "id", transform=abs)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert len(list(h5fast.Loader(data, 10, workers=2))) == 12
            print(len(caught))
            if not os.fork():
                os._exit(0)
            print(*(warning.category.__name__ for warning in caught))
    """
    assert shards.run_python(code, *paths).stdout.split() == ["0", "DeprecationWarning"]


def test_a_limit_on_shared_memory_is_named(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 20, 1 << 20))
    data = h5fast.Dataset.from_function(lambda i: np.full(50_000, i, "u1"), 100)
    assert [batch[0, 0] for batch in Loader(data, 1, workers=1)] == list(range(100))
    with pytest.raises(MemoryError, match="may share with its workers"):
        list(Loader(data, 1, workers=1))


@pytest.mark.parametrize("shuffle", [True, "chunks"])
def test_strings_and_sequences_reach_the_workers(tmp_path, shuffle):
    with h5py.File(tmp_path / "a.h5", "w") as f:
        f["name"] = [f"n{i}" for i in range(20)]
        runs = f.create_dataset("run", (20,), h5py.vlen_dtype("i4"), chunks=4, compression=1)
        for i in range(20):
            runs[i] = np.arange(i)
    data = h5fast.Dataset(tmp_path / "a.h5", ["name", "run"], transform=dict)
    assert_same(*(list(Loader(data, 6, shuffle=shuffle, workers=n)) for n in (2, 0)))


def test_both_sides_of_a_fork_finish_the_pass_and_nothing_is_printed_twice(paths):
    code = """
        import os, sys, h5fast

        print("once")
        data = h5fast.Dataset(sys.argv[1:], "id", transform=abs)
        loader = h5fast.Loader(data, 10, workers=2)
        batches = iter(loader)
        seen = next(batches).tolist()
        child = os.fork()
        seen += [number for batch in [*batches, *loader] for number in batch]
        assert seen == [*range(120)] * 2
        if child:
            print(os.waitpid(child, 0)[1], len(list(loader)))
    """
    assert shards.run_python(code, *paths).stdout.split() == ["once", "0", "12"]


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"workers": -1}, ValueError), ({"workers": 1.5}, TypeError), ({"collate": 3}, TypeError),
     ({"errors": "ignore"}, ValueError), ({"prefetch": 10**9}, ValueError),
     ({"workers": 10**9}, ValueError)],
)  # fmt: skip
def test_bad_arguments_are_named(data, options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        Loader(data, 4, **options)
