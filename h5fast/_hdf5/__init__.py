"""Opening and describing files with h5py, and deciding what the native core may read."""
