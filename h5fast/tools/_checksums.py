"""Which filters would notice a flipped byte."""

from h5fast._model.description import Description

DEFLATE, FLETCHER32, _BZIP2 = 1, 3, 307
# A deflate stream ends in an Adler-32, and bzip2 has a CRC.
CHECKING_FILTERS = (DEFLATE, FLETCHER32, _BZIP2)


def has_checksums(description: Description) -> bool:
    """Whether every stored value lies under one. Variable-length data lies outside its chunk."""
    filters, table = description.layout.filters, description.chunk_table
    bits = sum(1 << i for i, (number, _) in enumerate(filters) if number in CHECKING_FILTERS)
    if not bits or description.dtype.hasobject:
        return False
    return table is None or bool((~table["mask"] & bits).all())
