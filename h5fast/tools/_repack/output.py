"""The new file appears whole or not at all."""

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Iterator
from typing import Any

import h5py
from h5py import h5, h5f, h5p

from h5fast._base.interrupts import raise_if_interrupted
from h5fast._base.system import reserve
from h5fast._hdf5 import raw

_SPARE_BYTES = 128 * 2**10
_POINTER_BYTES = 8


@contextlib.contextmanager
def published(target: str, force: bool) -> Iterator[str]:
    """A temporary path, which becomes `target` if the block ends well."""
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        try:
            os.close(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        except OSError as error:
            raise OSError(error.errno, error.strerror, target) from None
        yield temporary
        with open(temporary, "rb") as file:
            os.fsync(file.fileno())
        if not force and os.path.lexists(target):
            raise FileExistsError(f"{target!r} exists; to replace it, pass --force (force=True)")
        raise_if_interrupted()
        os.replace(temporary, target)
    except (OSError, RuntimeError) as error:
        # HDF5 buries the cause of a failed write in its text.
        found = re.search(r"(?:write failed|extend file).*?errno = (\d+)", str(error), re.S)
        number = int(found[1]) if found else getattr(error, "errno", None) or 0
        if not found and number not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(number, os.strerror(number), target) from error
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)


@contextlib.contextmanager
def created(path: str, properties: Any) -> Iterator[h5py.File]:
    access = h5p.create(h5p.FILE_ACCESS)
    # The 1.8 format is the oldest that holds large attributes, and it checksums its metadata.
    access.set_libver_bounds(h5f.LIBVER_V18, h5f.LIBVER_LATEST)
    # HDF5 would write buffered values as an object is dropped, where a failure cannot be raised.
    access.set_sieve_buf_size(0)
    access.set_cache(0, 0, 0, 1.0)
    with h5py.File(h5f.create(os.fsencode(path), h5f.ACC_TRUNC, properties, access)) as file:
        yield file


class DiskReserve:
    """Takes disk space ahead: HDF5 crashes if the disk fills amid variable-length values."""

    def __init__(self, file: h5py.File) -> None:
        self._file, self._descriptor = file.id, file.id.get_vfd_handle()
        self._taken = 0

    def taken(self, items: int, nbytes: int) -> contextlib.AbstractContextManager[None]:
        """For so many variable-length values of this size in all."""
        # Each value has a header, padding and an address, and a heap can be half empty.
        return self._reserved(2 * nbytes + 64 * items)

    def taken_for(self, kind: Any, values: raw.Raw) -> contextlib.AbstractContextManager[None]:
        if not raw.has_pointers(kind):
            return contextlib.nullcontext()
        return self.taken(values.nbytes // _POINTER_BYTES, raw.held_bytes(kind, values))

    def taken_if_old(self, nbytes: int) -> contextlib.AbstractContextManager[None]:
        """An old HDF5 crashes amid other values too. A new one is spared the cost."""
        return self._reserved(nbytes) if h5.get_libversion() < (1, 14) else contextlib.nullcontext()

    @contextlib.contextmanager
    def _reserved(self, nbytes: int) -> Iterator[None]:
        """For so many bytes, and for what HDF5 has yet to write."""
        end = self._file.get_filesize() + nbytes + _SPARE_BYTES
        reserve(self._descriptor, self._taken, end)
        yield
        size = self._file.get_filesize()
        os.ftruncate(self._descriptor, size)
        self._taken = min(size, end)
