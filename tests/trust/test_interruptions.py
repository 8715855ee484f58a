"""Ctrl-C, a fork and the interpreter's exit, each in the middle of a job."""

import pytest
from oracle import write
from troubles import VALUES, in_new_process, write_values


@pytest.mark.parametrize(("threads", "progress"), [(1, False), (3, False), (3, True)])
def test_ctrl_c_ends_the_read_and_all_writing(tmp_path, threads, progress):
    path = write_values(tmp_path / "a.h5")
    printed = in_new_process(
        f"""
        import signal, threading, time
        array = h5fast.open([sys.argv[1]] * 300)["x"]
        out = np.zeros(len(array), array.dtype)

        def interrupt():
            while not _core.counters()["chunks_decoded"]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        _core.inject_faults(delay_us=10_000, most_bytes=1024)
        threading.Thread(target=interrupt).start()
        try:
            array.read(np.s_[:, 7], out=out, threads={threads}, progress={progress})
        except KeyboardInterrupt:
            then = _core.counters(), out.tobytes()
            time.sleep(0.2)
            assert (_core.counters(), out.tobytes()) == then
            print(np.count_nonzero(out) < len(out) / 2)
        _core.inject_faults()
        print(array[:256].sum())
        """,
        path,
    )
    assert printed.split() == ["True", str(VALUES.sum())]


@pytest.mark.parametrize("options", [{"scaleoffset": 0}, {"compression": "gzip"}])
def test_ctrl_c_at_any_call_leaves_h5py_unlocked(tmp_path, options):
    printed = in_new_process(
        """
        import itertools
        from concurrent.futures import ThreadPoolExecutor
        from h5py._objects import phil

        def is_free():
            return phil.acquire(False) and not phil.release()

        def interrupt(frame, event, _):
            if frame.f_code.co_filename.endswith("contextlib.py") and next(calls) == nth:
                raise KeyboardInterrupt

        other_thread = ThreadPoolExecutor(1)
        for nth in itertools.count():
            calls = itertools.count()
            sys.settrace(interrupt)
            try:
                h5fast.read(sys.argv[1], "x", 5)
                break
            except KeyboardInterrupt:
                assert other_thread.submit(is_free).result(), nth
        print(nth > 10)
        """,
        write(tmp_path / "a.h5", VALUES[:, :4], chunks=(1, 4), **options),
    )
    assert printed.split() == ["True"]


def test_a_child_forked_while_a_loader_plans_can_load(tmp_path):
    printed = in_new_process(
        """
        import signal, threading
        from concurrent.futures import ThreadPoolExecutor

        def total():
            dataset = h5fast.Dataset(sys.argv[1], "x")
            return sum(batch.sum() for batch in h5fast.Loader(dataset, 64, shuffle="chunks"))

        # Each time that a thread of the parent is inside a cached property, a child loads too.
        def fork(frame, event, _):
            caller = frame.f_back
            if caller and caller.f_code.co_name == "__get__" and os.getpid() == parent:
                inside.append(forker.submit(load_in_child).result())

        def load_in_child():
            if child := os.fork():
                return os.waitpid(child, 0)[1]
            signal.alarm(20)
            # The next thread would take over the identity, and the locks, of one that is gone.
            for _ in range(8):
                threading.Thread(target=signal.pause).start()
            os._exit(int(total() != expected))

        parent, inside, forker = os.getpid(), [], ThreadPoolExecutor(1)
        # No loader has run yet, since only threads that start later are traced.
        expected = h5fast.Dataset(sys.argv[1], "x")[:].sum()
        forker.submit(int).result()
        threading.settrace(fork)
        print(total() == expected, set(inside))
        """,
        write_values(tmp_path / "a.h5"),
    )
    assert printed.split() == ["True", "{0}"]


def test_the_loader_thread_imports_nothing_that_a_fork_could_leave_locked(tmp_path):
    printed = in_new_process(
        """
        import threading

        def note(event, details):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                print(details[0])

        sys.addaudithook(note)
        for shuffle in (False, True, "chunks"):
            print(len(list(h5fast.Loader(h5fast.Dataset(sys.argv[1], "x"), 64, shuffle=shuffle))))
        """,
        write_values(tmp_path / "a.h5"),
    )
    assert printed.split() == ["4"] * 3


def test_a_child_forked_during_a_job_reads_and_finishes_that_job(tmp_path):
    printed = in_new_process(
        """
        import signal, threading
        from h5fast._stores.result import plan_read
        from h5fast._engine.work import Work

        array = h5fast.open(sys.argv[1])["x"]
        _core.inject_faults(delay_us=1000, most_bytes=16)
        reader = threading.Thread(target=lambda: print("thread", array.read(threads=3).sum()))
        reader.start()
        work = Work()
        result = plan_read(work, array._store, ...)
        pending = work.submit(3)
        child = os.fork()
        signal.alarm(100)
        if child:
            assert os.waitpid(child, 0)[1] == 0
        _core.inject_faults()
        pending.wait()
        if child:
            reader.join()
        print("job", result().sum(), "again", array.read(threads=3).sum(), flush=True)
        """,
        write_values(tmp_path / "a.h5"),
    )
    total = VALUES.sum()
    both = f"job {total} again {total}"
    assert printed.splitlines() == [both, f"thread {total}", both]


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=forever, daemon=True).start()",
        "work = Work(); plan_read(work, array._store, ...); pending = work.submit(3)",
    ],
    ids=["daemon thread", "background job"],
)
def test_the_interpreter_exits_with_a_job_in_flight(tmp_path, start):
    printed = in_new_process(
        f"""
        import threading, time
        from h5fast._stores.result import plan_read
        from h5fast._engine.work import Work

        def forever():
            while True:
                array.read(threads=3)

        array = h5fast.open([sys.argv[1]] * 30)["x"]
        _core.inject_faults(delay_us=5000, most_bytes=4096)
        {start}
        while not _core.counters()["chunks_decoded"]:
            time.sleep(0.001)
        print("leaving")
        """,
        write_values(tmp_path / "a.h5"),
    )
    assert printed == "leaving"
