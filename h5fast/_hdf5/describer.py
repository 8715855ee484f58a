"""Describing many datasets of one open file, each with a single opening."""

import h5py
from h5py import h5d

from h5fast._hdf5.describe import describe_in
from h5fast._hdf5.files import may_change
from h5fast._hdf5.kept import found_here
from h5fast._hdf5.meaning import meaning_of
from h5fast._hdf5.outline import outline_of, plain_description
from h5fast._hdf5.repack_record import may_have_record
from h5fast._model.description import Description
from h5fast._storage.identity import FileIdentity


class Describer:
    """It says what `describe_in` says. The caller holds h5py's lock."""

    def __init__(self, file: h5py.File, identity: FileIdentity, to_join: bool = False) -> None:
        self.file, self.identity, self._to_join = file, identity, to_join
        self._id = file.id
        self._is_plain = not (may_change(self._id) or may_have_record(self._id))

    def __call__(self, name: str) -> Description:
        return self.if_here(name) or describe_in(self.file, self.identity, name, self._to_join)

    def if_here(self, name: str) -> Description | None:
        """None unless the name leads to a dataset in this very file."""
        dataset, facts = found_here(self._id, name, self._is_plain)
        if not isinstance(dataset, h5d.DatasetID):
            return None
        plain = facts and plain_description(self.identity, name, outline_of(dataset, facts))
        if not plain:
            # While it is open, opening it again costs little.
            return describe_in(self.file, self.identity, name, self._to_join)
        meaning = meaning_of(dataset) if self._to_join else ()
        return plain.with_layout(meaning=meaning) if meaning else plain
