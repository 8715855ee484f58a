"""netCDF-4's groups, dimensions and variables, as h5netcdf finds them in an HDF5 file.

A dimension is a dimension scale, which a group shares with the groups below it. An axis without a
scale gets a dimension of its own group that has its length, or else a new, *phony* one.
"""

import posixpath
from collections import ChainMap, Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5g, h5o, h5p, h5r, h5s, h5t
from h5py._objects import phil

from h5fast._base.errors import raising_trouble
from h5fast._base.names import as_bytes, as_text
from h5fast._base.pickles import picklable
from h5fast._hdf5.external import readable
from h5fast._hdf5.groups import link_names
from h5fast._hdf5.netcdf_attributes import NetcdfAttributes
from h5fast._hdf5.netcdf_values import encoding_of, read_padded, short_coordinate, with_strings
from h5fast._hdf5.opening import open_remote
from h5fast._model.description import Shape
from h5fast._storage.identity import FileIdentity

_SCALE = b"DIMENSION_SCALE"
_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
# It starts the stored name of a variable that is called like a dimension, but is not its scale.
_NOT_A_SCALE = "_nc4_non_coord_"


class GroupNotFoundError(OSError):
    pass


class _Dimension(NamedTuple):
    size: int
    is_unlimited: bool = False
    number: Any = None  # by which `_Netcdf4Coordinates` names it


class NetcdfFile:
    """xarray keeps it open. It holds no HDF5 object but the file, so it is quick to close."""

    def __init__(self, file: h5py.File, sort_phony: bool, decode_strings: bool) -> None:
        self.file, self.sort_phony, self.decode_strings = file, sort_phony, decode_strings
        self.number = file.id.fileno
        self.scales = self.phonies = 0
        self._groups: dict[str, NetcdfGroup] = {}
        self._in_order = self.paths("/")

    def group(self, path: str | None) -> NetcdfGroup:
        path = "/" + (path or "").strip("/")
        # netCDF-C numbers phony dimensions through the whole tree, so earlier groups count.
        while self.sort_phony and path not in self._groups and next(self._in_order, None):
            pass
        return self._group(path)

    def _group(self, path: str) -> NetcdfGroup:
        if path not in self._groups:
            above, name = posixpath.split(path)
            parent = self._group(above) if name else None
            if parent and name not in parent.children:
                raise GroupNotFoundError(f"group not found: {name}")
            with phil:
                self._groups[path] = NetcdfGroup(self, path, parent)
        return self._groups[path]

    def paths(self, top: str) -> Iterator[str]:
        """A group and all below it, each before its children."""
        children = self._group(top).children
        yield top
        for name in children:
            yield from self.paths(posixpath.join(top, name))

    def close(self) -> None:
        self.file.close()


@picklable
def open_netcdf(
    path: str | FileIdentity, phony_dims: str, decode_vlen_strings: bool | None, **options: Any
) -> NetcdfFile:
    if phony_dims not in ("sort", "access"):
        raise ValueError(f"phony_dims must be 'sort' or 'access', not {phony_dims!r}")
    # A remote file keeps its version, however often xarray opens it again.
    file = open_remote(path) if isinstance(path, FileIdentity) else h5py.File(path, **options)
    return NetcdfFile(file, phony_dims == "sort", bool(decode_vlen_strings))


class NetcdfGroup:
    is_validated = False  # against what xarray read before it reopened the file

    def __init__(self, root: NetcdfFile, path: str, parent: NetcdfGroup | None) -> None:
        self.root, self.path, self._parent = root, path, parent
        self.children: list[str] = []
        self.variables: dict[str, NetcdfVariable] = {}
        self.own_dimensions: dict[str, _Dimension] = {}
        # What the groups above define is visible here too.
        self.dimensions: dict[str, _Dimension] = dict(parent.dimensions) if parent else {}
        self._scale_names: dict[object, str] = dict(parent._scale_names) if parent else {}
        self._named_types: dict[str, h5t.TypeID] = dict(parent._named_types) if parent else {}
        # By path, the length and CRC-32 of each index coordinate that was read, here and above.
        self.digests: ChainMap[str, Any] = parent.digests.new_child() if parent else ChainMap()

        group = h5g.open(root.file.id, as_bytes(path))
        creation = group.get_create_plist()
        self.attributes = NetcdfAttributes(group, creation).visible()
        for name in link_names(group, creation):
            self._add(as_text(name), h5o.open(group, name))
        self._name_axes()

    @cached_property
    def item_count(self) -> int:
        """The members and axis lengths here and above, which an append increases."""
        count = len(self.children) + len(self.own_dimensions)
        for variable in self.variables.values():
            count += 1 + sum(variable.stored_shape or ())
        return count + (self._parent.item_count if self._parent else 0)

    def _add(self, name: str, member: Any) -> None:
        if isinstance(member, h5g.GroupID):
            self.children.append(name)
            return
        if isinstance(member, h5t.TypeID):
            self._named_types[name] = member.copy()
            return
        creation = member.get_create_plist()
        attributes = NetcdfAttributes(member, creation)
        is_scale = isinstance(kind := attributes.stored(b"CLASS"), bytes) and kind == _SCALE
        if is_scale:
            self._add_scale(name, member, attributes)
        if _ONLY_A_DIMENSION not in str(attributes.stored(b"NAME", "")):
            variable = NetcdfVariable(self, name, member, creation, attributes, is_scale)
            self.variables[name.replace(_NOT_A_SCALE, "")] = variable

    def _add_scale(self, name: str, scale: h5d.DatasetID, attributes: NetcdfAttributes) -> None:
        space = scale.get_space()
        lengths = set((space.get_simple_extent_dims() or ())[:1])
        is_unlimited = space.get_simple_extent_dims(maxdims=True) == (h5s.UNLIMITED,)
        if is_unlimited or not lengths:
            users = attributes.stored(b"REFERENCE_LIST", ())
            lengths |= {h5r.dereference(user, scale).shape[axis] for user, axis in users}
        if len(lengths) > 1 and not is_unlimited:
            raise ValueError(
                f"the scale {name!r} in {self.root.file.filename!r} has no length of its own, "
                f"and is attached to axes of the lengths {sorted(lengths)}"
            )
        number = np.ravel(attributes.stored(b"_Netcdf4Dimid", self.root.scales))[0]
        dimension = _Dimension(max(lengths, default=0), is_unlimited, number)
        self.dimensions[name] = self.own_dimensions[name] = dimension
        # `h5o.get_info` would measure the whole chunk index.
        found = h5g.get_objinfo(scale)
        self._scale_names[found.fileno, found.objno[0]] = name
        self.root.scales += 1

    def _name_axes(self) -> None:
        needed: Counter[int] = Counter()
        for variable in self.variables.values():
            if not (variable.is_scale or variable.scales):
                needed |= Counter(variable.stored_shape or ())
        fixed = Counter(each.size for each in self.own_dimensions.values() if not each.is_unlimited)
        for size, count in needed.items():
            for _ in range(fixed[size], count):
                self._add_phony(size)
        for variable in self.variables.values():
            variable.dimensions = self._dimensions_of(variable)

    def _add_phony(self, size: int) -> str:
        name = f"phony_dim_{self.root.phonies + self.root.sort_phony * self.root.scales}"
        self.root.phonies += 1
        self.dimensions[name] = self.own_dimensions[name] = _Dimension(size)
        return name

    def _dimensions_of(self, variable: NetcdfVariable) -> tuple[str, ...]:
        shape, name = variable.stored_shape or (), posixpath.basename(variable.path)
        if not shape:
            return ()
        if variable.dimension_numbers is not None:
            names = {each.number: key for key, each in self.dimensions.items()}
            return tuple(names[number] for number in variable.dimension_numbers)
        if variable.scales:
            return tuple(self._scale_name(variable, axis) for axis in range(len(variable.scales)))
        found = [name] if variable.is_scale or (len(shape) == 1 and name in self.dimensions) else []
        for size in shape[len(found) :]:
            own = self.own_dimensions.items()
            free = (key for key, each in own if each.size == size and key not in found)
            found.append(next(free, None) or self._add_phony(size))
        return tuple(found)

    def _scale_name(self, user: NetcdfVariable, axis: int) -> str:
        known = self._scale_names.get(user.scales[axis])
        return known or posixpath.basename(as_text(user.open().dims[axis].values()[-1].name))

    def name_of_type(self, stored: h5t.TypeID) -> str | None:
        return next((name for name, each in self._named_types.items() if each == stored), None)


class NetcdfVariable:
    dimensions: tuple[str, ...]  # the group names them, once it has met all its members

    def __init__(
        self,
        group: NetcdfGroup,
        name: str,
        dataset: h5d.DatasetID,
        creation: h5p.PropDCID,
        attributes: NetcdfAttributes,
        is_scale: bool,
    ) -> None:
        self.group, self.path, self.is_scale = group, posixpath.join(group.path, name), is_scale
        stored_type = dataset.get_type()
        self.stored_shape: Shape | None = dataset.shape
        self.dtype = stored_type.dtype
        file_number = dataset.fileno
        self.is_linked = file_number != group.root.number
        self.values = short_coordinate(dataset, creation, self.dtype) if is_scale else None
        self.attributes = attributes.visible()
        self._type_name = group.name_of_type(stored_type)
        self.encoding = encoding_of(creation, self.dtype, self._type_name)
        # No scale can be attached to a scale, so one of several axes lists its dimensions.
        is_listed = is_scale and len(self.stored_shape or ()) > 1
        self.dimension_numbers = attributes.stored(b"_Netcdf4Coordinates") if is_listed else None
        attached = attributes.scale_addresses()
        self.scales = [(file_number, address) for address in attached if address is not None]
        if 0 < len(self.scales) < len(attached):
            raise ValueError(
                f"{self.path!r} in {group.root.file.filename!r} has scales on only some of its axes"
            )

    @cached_property
    def shape(self) -> Shape:
        """That of its dimensions. Along an unlimited one, fewer values may be stored."""
        known = self.group.dimensions
        axes = zip(self.dimensions, self.stored_shape or (), strict=True)
        return tuple(known[name].size if name in known else length for name, length in axes)

    @property
    def is_index_coordinate(self) -> bool:
        return self.dimensions == (posixpath.basename(self.path),)

    def open(self) -> h5py.Dataset:
        return h5py.Dataset(h5d.open(self.group.root.file.id, as_bytes(self.path)), readonly=True)

    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        with raising_trouble():
            dataset = readable(self.open())
            values = read_padded(dataset, self.shape, key, self.group.root.decode_strings)
        return with_strings(values) if self._type_name and self.dtype.names else values
