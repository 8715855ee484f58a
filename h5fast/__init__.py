"""Read compressed HDF5 files on all cores, with exactly the results of h5py."""

try:
    from h5fast._core import counters as _counters  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__path__[0]} holds h5fast's source but not its compiled extension. Start Python in "
        "another folder to use the installed package, or run `pip install -e .` in the checkout."
    ) from error

# np.unique would import it on first use, and a fork during an import leaves that locked.
import numpy.ma  # noqa: F401

from h5fast._accelerate.patch import accelerate
from h5fast._base.cache import get_cache, set_cache
from h5fast._base.errors import CorruptDataError, FileChangedError
from h5fast._base.pickles import publish as _publish
from h5fast._base.threads import get_threads, set_threads
from h5fast._catalog.lookup import build_index
from h5fast._handles.array import Array
from h5fast._handles.file import File, open
from h5fast._handles.lazy import Lazy, load
from h5fast._handles.read import read
from h5fast.tables import Frame, read_frame
from h5fast.tools import explain, repack, verify
from h5fast.training import Dataset, Loader, rng

__version__ = "0.1.0"

__all__ = [
    "Array",
    "CorruptDataError",
    "Dataset",
    "File",
    "FileChangedError",
    "Frame",
    "Lazy",
    "Loader",
    "accelerate",
    "build_index",
    "explain",
    "get_cache",
    "get_threads",
    "load",
    "open",
    "read",
    "read_frame",
    "repack",
    "rng",
    "set_cache",
    "set_threads",
    "verify",
]
_publish(globals())

set_cache(None)
