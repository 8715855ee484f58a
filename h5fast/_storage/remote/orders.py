"""Filling the orders of the core's tasks: see csrc/storage/remote.h."""

import asyncio
import errno
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from h5fast import _core
from h5fast._base.pool import raise_if_abandoned
from h5fast._storage.remote import failures, file_objects, loop, transport
from h5fast._storage.remote.merging import Transfer, transfers
from h5fast._storage.remote.stores import file_system_class
from h5fast._storage.remote.transport import Pinned
from h5fast._storage.urls import SCHEMES, Url

# The tasks of one job order at about the same time, and a sample's fields are often neighbours.
_GATHERING_SECONDS = 0.001

_folders: weakref.WeakValueDictionary[int, Url] = weakref.WeakValueDictionary()


def core_files(
    folder: Url, paths: NDArray[Any], files: NDArray[Any], names: Iterable[Any]
) -> _core.RemoteFiles:
    """The core's view of an index's files."""
    contents: tuple[bytes, ...] = ()
    if all(getattr(key, "contents", None) for key in folder.keys.values()):
        contents = tuple(name.key.contents for name in names)
    for scheme in {name.partition(":")[0] for name in folder.keys} & SCHEMES.keys():
        file_system_class(Url(f"{scheme}://"))  # a background thread must import nothing
    _folders[id(folder)] = folder
    return _core.RemoteFiles(os.fsencode(folder), paths, files, folder, folder.access, contents)


def attend() -> None:
    """The core calls this when a remote job starts, and now and then while it is waited for."""
    raise_if_abandoned()
    network = loop.network()
    if not network.takes_orders:
        network.loop.call_soon_threadsafe(_watch, network, _core.mailbox())
    file_objects.read_for_others()


def _watch(network: loop.Network, mailbox: int) -> None:
    def gather() -> None:
        network.loop.remove_reader(mailbox)
        network.loop.call_later(_GATHERING_SECONDS, take)

    def take() -> None:
        network.loop.add_reader(mailbox, gather)
        by_file = defaultdict(list)
        for order in _core.take_orders():
            by_file[order.file].append(order)
        for file, orders in by_file.items():
            _start(network, file, orders)

    if not network.takes_orders:
        network.takes_orders = True
        network.loop.add_reader(mailbox, gather)


def _start(
    network: loop.Network, named: tuple[int, bytes, int, int], orders: list[_core.Order]
) -> None:
    owner, path, size, version = named
    try:
        file = Pinned(_folders[owner].at(os.fsdecode(path)), size, version)
        wanted = (
            (start, stop, (order, number))
            for order in orders
            for number, (start, stop) in enumerate(order.extents)
        )
        for transfer in transfers(wanted, transport.GAP, transport.LARGEST_REQUEST):
            network.spawn(_fill(file, transfer))
    except Exception as error:
        for order in orders:
            order.fail(errno.EREMOTE, str(error) or type(error).__name__)


async def _fill(file: Pinned, transfer: Transfer[tuple[_core.Order, int]]) -> None:
    first, end, pieces = transfer
    orders = {order for _, _, (order, _) in pieces}
    try:
        fetched = await transport.fetch(file, first, end, lambda: any(o.is_open for o in orders))
        content = memoryview(fetched)
        for start, stop, (order, number) in pieces:
            order.fill(number, start, content[start - first : stop - first])
    except (Exception, asyncio.CancelledError) as error:
        failure = failures.of_error(error, file.url)  # type: ignore[arg-type]
        for order in orders:
            order.fail(failure.number, failure.cause.encode(errors="replace").decode())
