"""What programs may rely on. A line of the fixture may be extended, but never broken."""

import inspect
from pathlib import Path

import pytest

import h5fast
import h5fast.tools

PINNED = (Path(__file__).parent / "fixtures" / "public_interface.txt").read_text().splitlines()
SPECIAL = {
    "__init__",
    "__getitem__",
    "__getitems__",
    "__len__",
    "__iter__",
    "__array__",
    "__enter__",
}


def signature(function):
    """Without the annotations, which may change."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name[0] != "_"]
    return str(inspect.Signature(bare))


def describe(module):
    for name in module.__all__:
        member = getattr(module, name)
        if not inspect.isclass(member):
            yield f"{module.__name__}.{name}{signature(member)}"
            continue
        yield f"{module.__name__}.{name}"
        own = [each for each in member.__mro__ if each.__module__.startswith("h5fast")]
        for key in sorted({key for each in own for key in vars(each)}):
            value = inspect.getattr_static(member, key)
            if key[0] != "_" or key in SPECIAL:
                suffix = signature(value) if inspect.isfunction(value) else ""
                yield f"{module.__name__}.{name}.{key}{suffix}"


@pytest.mark.parametrize("name", ["h5fast", "h5fast.tools", "h5fast.torch"])
def test_names_and_signatures(name):
    if name == "h5fast.torch":
        pytest.importorskip("torch")
    module = __import__(name, fromlist=["_"])
    start = PINNED.index(f"[{name}]") + 1
    assert list(describe(module)) == PINNED[start : PINNED.index("", start)]


def test_errors_are_os_errors():
    assert h5fast.CorruptDataError.__bases__ == h5fast.FileChangedError.__bases__ == (OSError,)
