"""The saved form of a loader's progress."""

from collections.abc import Mapping
from itertools import chain, pairwise
from typing import Any, NamedTuple

from h5fast._base.pickles import picklable
from h5fast.training._indices import integer
from h5fast.training._order.buffer_size import UNRECORDED, BufferSize
from h5fast.training._order.orders import Order
from h5fast.training._order.shares import Spans
from h5fast.training._samples.evidence import Evidence

# Covers the keys below, and the orders that their positions refer to. Version 1 lacks the evidence,
# version 2 the weights and the epoch's size, and version 3 the buffer's size and `files`.
VERSION = 4


@picklable
class EpochProgress(NamedTuple):
    seed: int
    epoch: int
    parts: int
    unread: Spans
    buffer_size: BufferSize = UNRECORDED


def dump(progress: EpochProgress, order: Order) -> dict[str, Any]:
    footprint, shuffle = order.footprint, order.shuffle
    probes, names = footprint.evidence()
    return {
        "version": VERSION,
        "samples": footprint.size,
        "fingerprint": footprint.fingerprint(shuffle == "chunks"),
        "probes": list(probes),
        "names": list(names),
        "files": footprint.files_digest,
        "shuffle": shuffle,
        "shuffle_buffer_samples": progress.buffer_size[0],
        "max_group_samples": progress.buffer_size[1],
        "weights": order.weights and order.weights.digest,
        "epoch_size": order.length,
        "seed": progress.seed,
        "epoch": progress.epoch,
        "parts": progress.parts,
        "unread": [list(span) for span in progress.unread],
    }


def load(state: Any, order: Order) -> EpochProgress:
    footprint, shuffle, evidence = order.footprint, order.shuffle, None
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a loader's state: pass what state_dict() returned")
    if state["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"the state has version {state['version']!r}, and this h5fast reads 1 to {VERSION}"
        )
    try:
        saved = (state["shuffle"], state["samples"], state["fingerprint"])
        weights, length = None, state["samples"]
        files_digest, buffer_size = None, UNRECORDED
        if state["version"] > 3:
            files_digest = state["files"]
            buffer_size = (
                integer("shuffle_buffer_samples", state["shuffle_buffer_samples"], 0),
                integer("max_group_samples", state["max_group_samples"], 0),
            )
        if state["version"] > 2:
            weights, length = state["weights"], state["epoch_size"]
        if state["version"] > 1:
            evidence = Evidence(list(state["probes"]), list(state["names"]))
        progress = EpochProgress(
            integer("seed", state["seed"]),
            integer("epoch", state["epoch"], 0),
            integer("parts", state["parts"], 1),
            tuple((integer("unread", a), integer("unread", b)) for a, b in state["unread"]),
            buffer_size,
        )
    except KeyError as error:
        raise ValueError(f"the state is damaged: it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"the state is damaged: {error}") from None

    if weights != (order.weights and order.weights.digest):
        which = "no" if weights is None else "other" if order.weights else "some"
        raise ValueError(
            f"the state was saved with {which} weights, so its position means nothing here: give "
            f"the same, or start a whole epoch with set_epoch"
        )
    if saved[0] != shuffle:
        raise ValueError(f"the state is for shuffle={saved[0]!r}, not shuffle={shuffle!r}")
    if saved[1] != footprint.size:
        raise ValueError(f"the state is from other data: {saved[1]} samples, not {footprint.size}")
    if length != order.length:
        raise ValueError(f"the state is for epoch_size={length!r}, not {order.length}")
    if saved[2] != footprint.fingerprint(shuffle == "chunks"):
        raise ValueError(
            "the state is from other data: the number of samples is the same, but the files, "
            "their order, the fields, the windows or the subset differ"
        )
    if evidence is not None and (difference := evidence.difference(footprint.evidence())):
        raise ValueError(f"the state is from other data: {difference}")
    if files_digest and footprint.files_digest not in (None, files_digest):
        raise ValueError(
            "the state is from other data: the files have the same sizes, but some have other "
            "contents or come in another order"
        )
    if not buffer_size[1] <= buffer_size[0] <= footprint.size:
        raise ValueError(f"the state is damaged: its shuffle buffer has size {buffer_size}")
    if any(a > b for a, b in pairwise(chain([0], *progress.unread, [order.length]))):
        raise ValueError("the state is damaged: its unread spans overlap or lie outside the data")
    if progress.parts > max(order.length, 1) and progress.unread:
        raise ValueError("the state is damaged: it counts more ranks than there are samples")
    return progress
