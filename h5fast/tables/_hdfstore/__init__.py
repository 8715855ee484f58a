"""The files that pandas' `to_hdf` writes."""
