"""`accelerate`: h5py's own reads, through the engine wherever that gains.

`patch.py` takes over h5py's methods, `gauge.py` says whether a read would gain, `indexes.py` finds
the dataset's store, and `reads.py` reads what h5py would accept. Any of them can leave a read to
h5py, which then also raises the errors. `startup/` and `tally.py` serve `h5fast run`.
"""
