"""A glob never omits files silently."""

import os

import pytest
from oracle import write

import h5fast


@pytest.mark.parametrize(
    ("link", "pattern"),
    [("a/1.h5", "a/*.h5"), ("b", "*/0.h5"), ("b", "*/*.h5"), ("a/b", "**/*.h5")],
)
def test_glob_raises_on_dangling_symbolic_link(tmp_path, link, pattern):
    (tmp_path / "a").mkdir()
    write(tmp_path / "a/0.h5", [1])
    assert h5fast.read(tmp_path / pattern, "x").tolist() == [1]
    (tmp_path / link).symlink_to("absent")
    for read in (
        lambda: h5fast.read(tmp_path / pattern, "x"),
        lambda: h5fast.Dataset(tmp_path / pattern, "x"),
        lambda: h5fast.open(tmp_path / pattern, index=tmp_path / "index")["x"],
    ):
        with pytest.raises(FileNotFoundError, match=f"/{link}'"):
            read()


def test_glob_raises_on_unreadable_directory(tmp_path, monkeypatch):
    for name in "a", "b":
        (tmp_path / name).mkdir()
    write(tmp_path / "a/0.h5", [1])
    # Permission bits do not restrict root.
    monkeypatch.setattr(os, "access", lambda path, _: path != str(tmp_path / "b"))
    with pytest.raises(PermissionError, match="/b'"):
        h5fast.read(tmp_path / "*/*.h5", "x")


@pytest.mark.parametrize(("link", "pattern"), [("a/debug.log", "**/*.h5"), ("README.md", "*/*.h5")])
def test_glob_ignores_dangling_link_with_other_extension(tmp_path, link, pattern):
    (tmp_path / "a").mkdir()
    write(tmp_path / "a/0.h5", [1])
    (tmp_path / link).symlink_to("absent")
    assert h5fast.read(tmp_path / pattern, "x").tolist() == [1]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*/fold[7]/*.h5", [0, 2]),
        ("**/fold[7]/a.h5", [0, 2]),
        ("*/a[1]_x.h5", [3, 5]),
        ("[ab]/fold[67]/a.h5", [1, 2]),
    ],
)
def test_literal_component_takes_precedence_after_wildcard(tmp_path, pattern, expected):
    names = "a/fold[7]/a a/fold7/a b/fold7/a a/a[1]_x a/a1_x b/a1_x"
    for value, name in enumerate(names.split()):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / f"{name}.h5", [value])
    assert h5fast.read(tmp_path / pattern, "x").tolist() == expected
