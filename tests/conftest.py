import os
import signal
import sys
from pathlib import Path

# Before netCDF4, which points HDF5 at its own plugins. h5py cannot write with those.
import hdf5plugin  # noqa: F401
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests and their subprocesses use only loopback.
os.environ["GCSFS_NO_TELEMETRY"] = "1"  # gcsfs would probe a cloud metadata address.
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS for the name of ::ffff:127.0.0.1.
# A shell's background job ignores SIGINT, and the subprocesses of the Ctrl-C tests inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# `make portable` hides this name too, so that it skips what macOS would.
IS_LINUX = hasattr(os, "sched_getaffinity")


def pytest_collection_modifyitems(items):
    for item in items:
        if not IS_LINUX and (mark := item.get_closest_marker("linux")):
            item.add_marker(pytest.mark.skip(f"only Linux has {mark.args[0]}"))


@pytest.fixture(autouse=True)
def seed_torch():
    """A loader's default seed is torch's, which is otherwise random."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def corpus():
    """The folder of public files from other writers, which the project does not carry."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip("the corpus of public files is not beside the checkout, in ../shared/corpus")
    return folder


@pytest.fixture(scope="session")
def edge_files(tmp_path_factory):
    """A folder with a file for each hazard, and the damaged ones in `damaged`."""
    import edge_cases

    folder = tmp_path_factory.mktemp("edge")
    edge_cases.main(folder)
    return folder
