"""Which filters the native core undoes, and finding h5py a plugin for the others."""

import importlib

from h5py import h5p, h5z

from h5fast import _core
from h5fast._base.errors import NotNativeError
from h5fast._model.description import Filter

INSTALL_PLUGINS = "hdf5plugin has many filters: run `pip install hdf5plugin`"

_BLOSC, _BITSHUFFLE, _BLOSC2 = 32001, 32008, 32026
_BLOSC_CODECS = (0, 1, 2, 4, 5)  # C-Blosc2 has no Snappy, which is 3
_NAMES = _core.FILTERS | {
    4: "szip",
    5: "nbit",
    6: "scaleoffset",
    305: "lzo",
    307: "bzip2",
    32013: "zfp",
    32017: "sz",
    32018: "fcidecomp",
    32022: "bitgroom",
    32024: "sz3",
    32028: "sperr",
}


def filter_name(number: int) -> str:
    return _NAMES.get(number, f"filter {number}")


def _described(number: int) -> str:
    return f"filter {number} ({_NAMES[number]})" if number in _NAMES else f"filter {number}"


def pipeline(properties: h5p.PropDCID) -> tuple[Filter, ...]:
    """In the order applied. `Dataset.compression` and its kin lose the order and any repeats."""
    filters = map(properties.get_filter, range(properties.get_nfilters()))
    return tuple((number, tuple(values)) for number, _, values, _ in filters)


def require_native(filters: tuple[Filter, ...]) -> None:
    for number, values in filters:
        if number not in _core.FILTERS:
            raise NotNativeError(f"h5fast has no decoder for {_described(number)}")
        if number in (_BLOSC, _BLOSC2) and len(values) > 6 and values[6] not in _BLOSC_CODECS:
            codec = "Snappy" if values[6] == 3 else f"codec {values[6]}"
            raise NotNativeError(f"h5fast has no decoder for {codec} in {_described(number)}")
        if number == _BITSHUFFLE and len(values) > 4 and values[4] not in (0, 2, 3):
            raise NotNativeError(f"h5fast has no decoder for codec {values[4]} in bitshuffle")


def may_need_plugins(filters: tuple[Filter, ...]) -> bool:
    """Each Blosc2 frame names its own codec, so only decoding tells whether the core has it."""
    return any(number == _BLOSC2 for number, _ in filters)


def import_plugins() -> bool:
    """Whether hdf5plugin is installed. Importing it registers its filters with h5py."""
    try:
        importlib.import_module("hdf5plugin")
    except ImportError:
        return False
    return True


def load_plugins(filters: tuple[Filter, ...]) -> str:
    """Import hdf5plugin if h5py needs it. Returns advice on the filters that are still missing."""
    missing = [number for number, _ in filters if not h5z.filter_avail(number)]
    if not missing:
        return ""
    advice = INSTALL_PLUGINS
    if import_plugins():
        advice = "hdf5plugin lacks it too: set HDF5_PLUGIN_PATH to a plugin for it"
    names = [_described(number) for number in missing if not h5z.filter_avail(number)]
    return f"it needs {' and '.join(names)}, which is not installed; {advice}" if names else ""
