"""A store that pandas 2.2.3 and PyTables 3.10.1 wrote gives the frames that were saved.

Running this file with those releases wrote the fixture. Current pandas is no oracle for it: it
returns the booleans as uint8, and cannot read a pytz zone without pytz.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from table_oracle import assert_reads_like

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pandas2.h5"
ROW_COUNT = 12
FORMATS = ["fixed", "table"]


def create_frames():
    numbers = np.arange(ROW_COUNT)
    hours = pd.date_range("2024-03-30 20:00", periods=ROW_COUNT, freq="h", unit="ns")
    zoned = hours.tz_localize("UTC").tz_convert("Europe/Paris")
    text = [f"naïve {number}" for number in numbers]
    columns = {
        "float": numbers / 4,
        "bool": numbers % 3 == 0,
        "milliseconds": hours.as_unit("ms"),
        "zoned": zoned,
    }
    indexes = {
        "frequency": hours,
        "zoned": pd.DatetimeIndex(zoned, freq=None),
        "timedelta": pd.TimedeltaIndex(numbers.astype("m8[s]").astype("m8[ns]")),
        "multi": pd.MultiIndex.from_arrays([numbers // 4, text], names=["bed", "lead"]),
    }
    return {name: pd.DataFrame(columns, index) for name, index in indexes.items()}


@pytest.mark.parametrize("store_format", FORMATS)
@pytest.mark.parametrize("name", create_frames())
def test_read_returns_saved_frame(store_format, name):
    assert_reads_like(create_frames()[name], FIXTURE, f"{store_format}/{name}")


if __name__ == "__main__":
    with pd.HDFStore(FIXTURE, "w", complib="zlib", complevel=1) as store:
        for name, frame in create_frames().items():
            for store_format in FORMATS:
                store.put(f"{store_format}/{name}", frame, store_format, index=False)
