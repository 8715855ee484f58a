"""DataFrames from pandas stores and Parquet. pandas and pyarrow are imported on first use."""

from h5fast.tables._frame import Frame, frame_for_fields, read_frame
from h5fast.tables._shards import is_parquet

__all__ = ["Frame", "frame_for_fields", "is_parquet", "read_frame"]
