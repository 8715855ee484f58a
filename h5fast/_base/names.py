"""The names of HDF5's objects, as text and as they are stored."""


def as_text(name: str | bytes) -> str:
    """h5py gives bytes for a name that is not UTF-8."""
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else name


def as_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")
