"""Which sample comes when, and on which rank."""

from h5fast._base.old_pickles import old_names

__getattr__ = old_names(__name__)
