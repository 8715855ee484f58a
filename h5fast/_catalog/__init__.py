"""From paths and names to stores."""

from h5fast._base.old_pickles import old_names

__getattr__ = old_names(__name__)
