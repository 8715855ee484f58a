"""What stores and Parquet both say about files that cannot be read, or cannot join."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import SupportsInt

from h5fast._base.errors import raise_unless_from_file
from h5fast._storage.identity import FileIdentity

type _Errors = type[Exception] | tuple[type[Exception], ...]

DAMAGED_METADATA = "damaged or unknown pandas metadata"


class RefusedPickleError(ValueError):
    """A pickle holds something that is not plain data."""


@contextmanager
def blaming(what: str, errors: _Errors = Exception, but: _Errors = ()) -> Iterator[None]:
    """Turn the errors that a file's contents cause into a ValueError that starts with `what`.

    pandas' metadata may be anything at all, so any error may come of it. A refusal is no damage.
    """
    try:
        yield
    except errors as error:
        if isinstance(error, (RefusedPickleError, but)):
            raise
        raise_unless_from_file(error)
        cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise ValueError(f"{what}: {cause!s:.500}") from error


def cannot_join(first: FileIdentity, other: FileIdentity, difference: str) -> str:
    return f"{first.path!r} and {other.path!r} cannot join: {difference}"


def check_float_range(
    integers: Iterable[SupportsInt], description: str, cause: str = "nulls"
) -> None:
    """Raise if any of `integers`, which `cause` turns into float64, is beyond its exact range."""
    for value in map(int, integers):
        if abs(value) > 2**53:
            raise ValueError(
                f"{description} has {cause}, so its integers would become float64, which rounds "
                f"values beyond 2**53 such as {value}. Leave it out with `columns=`, or save it "
                "from pandas with a nullable dtype such as Int64 and read it with h5fast.read_frame"
            )
