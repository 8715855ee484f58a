"""The restricted unpickler, without a file."""

import datetime as dt
import os
import pickle
import zoneinfo

import dateutil.tz
import numpy as np
import pandas as pd
import pytest
from dateutil.relativedelta import relativedelta

from h5fast.tables._errors import RefusedPickleError
from h5fast.tables._hdfstore import pickle_screen
from h5fast.tables._hdfstore.unpickle import unpickle

PARIS = zoneinfo.ZoneInfo("Europe/Paris")
VALUES = [
    *(None, True, 2**80, -1.5, 1j, "é\n", "x" * 300, b"", b"\xff", (), [(1, ["a"])], {1: {"a": 2}}),
    {2**64 - 1: 2**80, -(2**63): 0},
    *(dt.UTC, dt.timezone(dt.timedelta(hours=-3)), PARIS, dt.date(2020, 2, 3), dt.time(4, 5)),
    *(pd.Timestamp("2020-07-01", tz=PARIS), pd.Timestamp(1), pd.Timedelta("3s"), pd.NaT, pd.NA),
    *(np.int16(-3), np.float32(0.5), np.bool_(True), np.datetime64("2020-01-01")),
    *(pd.offsets.Milli(2), pd.offsets.BusinessHour(), pd.offsets.CDay(holidays=["2020-01-01"])),
    *(dateutil.tz.tzutc(), dateutil.tz.tzoffset(None, -60), dateutil.tz.gettz("Asia/Tokyo")),
]
# How dateutil 2 and pandas 3 spell these, whichever releases are installed.
FROM_STATE = b"ccopy_reg\n_reconstructor\n(cdateutil.tz.tz\n%s\ncdatetime\ntzinfo\np0\ng0\n(tRtR%s."
HOUR = b"cdatetime\ntimedelta\n(I0\nI3600\nI0\ntR"
ZONE_FILE = (
    b"cdateutil.tz.tz\ntzfile\n(NV%s\ntR(dV_ttinfo_std\nccopy_reg\n_reconstructor\n"
    b"(cdateutil.tz.tz\n_ttinfo\nc__builtin__\nobject\nNtR(dbsb."
)
DATE_OFFSET = (
    b"cpandas\nDateOffset\n(tR(dV_offset\nccopy_reg\n_reconstructor\n(cdateutil.relativedelta\n"
    b"relativedelta\nc__builtin__\nobject\nNtR(dbsV_use_relativedelta\nI01\nsVmonths\nI2\nsVn\nI3\nsb."
)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_come_back(protocol):
    for value in VALUES:
        assert repr(unpickle(pickle.dumps(value, protocol))) == repr(value)


@pytest.mark.parametrize("order", "CF")
def test_an_array_of_objects_comes_back(order):
    values = np.array([[f"{i % 700}", i, None] for i in range(40_000)], object, order=order)
    assert unpickle(pickle.dumps(values)).tolist() == values.tolist()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"(lp1\nS'caf\\xe9'\np2\naL5L\na.", ["café", 5]),
        (FROM_STATE % (b"tzutc", b""), dateutil.tz.tzutc()),
        (b"\x80\x02cdateutil.tz.tz\ntzutc\n)\x81.", dateutil.tz.tzutc()),
        (
            FROM_STATE % (b"tzoffset", b"(dV_name\nNsV_offset\n%ssb" % HOUR),
            dateutil.tz.tzoffset(None, 3600),
        ),
        (ZONE_FILE % b"/var/db/timezone/zoneinfo/Asia/Tokyo", dateutil.tz.gettz("Asia/Tokyo")),
        (DATE_OFFSET, pd.DateOffset(3, months=2)),
        (
            b"ccopy_reg\n_reconstructor\n(cpandas.tseries.offsets\nWeek\nc__builtin__\nobject\nNtR"
            b"(dS'n'\nI2\nsS'kwds'\n(dS'weekday'\nI3\nssb.",
            pd.offsets.Week(2, weekday=3),
        ),
    ],
)
def test_pickles_of_older_writers(data, expected):
    assert unpickle(data) == expected


@pytest.mark.parametrize(
    ("data", "zone"),
    [
        (b"cpytz\n_p\n(VEurope/Paris\nI540\nI0\nVLMT\ntR.", "Europe/Paris"),
        (b"cpytz\n_UTC\n(tR.", "UTC"),
        (b"cpytz\nFixedOffset\n(I90\ntR.", "+01:30"),
    ],
)
def test_zones_of_pytz(data, zone):
    got, expected = (pd.Timestamp("2024-07-01", tz=each) for each in (unpickle(data), zone))
    assert (got, got.utcoffset()) == (expected, expected.utcoffset())


def test_a_local_zone_keeps_the_offset_of_its_writer():
    state = b"(dV_std_offset\n%ssV_dst_offset\n%ssb" % (HOUR, HOUR)
    zone = unpickle(FROM_STATE % (b"tzlocal", state))
    assert dt.datetime(2024, 7, 1, tzinfo=zone).utcoffset() == dt.timedelta(hours=1)


@pytest.mark.parametrize("name", ["/etc/localtime", "zoneinfo/../zoneinfo.d/UTC", "No/Where", ""])
def test_a_zone_is_found_only_by_its_name(name):
    with pytest.raises(RefusedPickleError, match="the zone in the file"):
        unpickle(ZONE_FILE % name.encode())


def test_the_screen_passes_over_a_column_of_strings_at_once(monkeypatch):
    seen, real = [], pickle_screen._instructions

    def spy(*arguments, **options):
        for instruction in real(*arguments, **options):
            seen.append(instruction)
            yield instruction

    monkeypatch.setattr(pickle_screen, "_instructions", spy)
    words = [f"word {number}" for number in range(5000)]
    assert unpickle(pickle.dumps(np.array(words, object), 4)).tolist() == words
    assert 0 < len(seen) < 50


def test_no_code_runs(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in range(6):
        with pytest.raises(RefusedPickleError, match="mkdir"):
            unpickle(pickle.dumps([Maker()], protocol))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "name"),
    [(np.ones(2), "a numpy array"), ({1}, "a set"), (relativedelta(days=1), "a relativedelta")],
)
def test_a_refusal_says_what_the_value_is(value, name):
    with pytest.raises(RefusedPickleError, match=name):
        unpickle(pickle.dumps([value], 5))


def _doubling(times):
    value = ()
    for _ in range(times):
        value = (value, value)
    return pickle.dumps(value, 2)[2:-1]


HARMFUL = {
    "getattr": b"c__builtin__\ngetattr\n(czoneinfo\nZoneInfo\nV__init__\ntR.",
    "dotted name": b"\x80\x04\x8c\x08datetime\x8c\x0edate.__class__\x93.",
    "another codec": b"c_codecs\nencode\n(Va\nVrot13\ntR.",
    "bytes of a size": b"c__builtin__\nbytes\n(L99999999999L\ntR.",
    "array at an address": b"cnumpy\nndarray\n((I1\ntVO\nS'12345678'\ntR.",
    "zone as a path": b"cpytz\n_p\n(V/etc/passwd\ntR.",
    "attributes of a class": b"cdateutil.tz.tz\ntzutc\n(N(dVname\nVdatetime.date\nstb.",
    "huge memo": b"Nr\xff\xff\xff\x7f.",
    "huge text memo": b"Np99999999999\n.",
    "huge bytes": b"\x8e" + (1 << 40).to_bytes(8, "little") + b".",
    "huge frame": b"\x95" + (1 << 40).to_bytes(8, "little") + b"N.",
    "deep key": b"})" + b"\x85" * 200_000 + b"Ns.",
    "deep key from the memo": b"()" + b"\x85" * 200_000 + b"q\x01(h\x01Ndl.",
    "deep key after an empty batch": b"})" + b"\x85" * 200_000 + b"(eNs.",
    "deep value": b")" + b"\x85" * 200_000 + b".",
    "doubling key": b"}" + _doubling(100) + b"Ns.",
    "doubling member": b"(" + _doubling(100) + b"\x91.",
    "doubling value": _doubling(30) + b".",
    "one text copied many times": (
        b"c_codecs\nencode\nq\x00(V" + b"a" * 10_000 + b"\ntq\x01(" + b"h\x00h\x01R" * 2000 + b"l."
    ),
    "keys of one hash": pickle.dumps({n * (2**61 - 1): 0 for n in range(2000)}, 2),
    "keys of one hash, as text": pickle.dumps({n * (2**61 - 1): 0 for n in range(2000)}, 0),
    "cycle": b"]q\x00h\x00a.",
    "no end": b"(lp0\n",
}


@pytest.mark.parametrize("name", HARMFUL)
def test_harmful_pickles_are_errors(name):
    with pytest.raises(ValueError, match=r"."):
        unpickle(HARMFUL[name])
