"""Finding out why a file is slow or whether it is sound, and rewriting it."""

from h5fast._base.pickles import publish as _publish
from h5fast.tools._compare import Comparison, compare_speed
from h5fast.tools._explain import Cost, Explanation, explain
from h5fast.tools._overview import Overview, explain_file
from h5fast.tools._repack import Repacked, repack
from h5fast.tools._verification import Finding, Verification
from h5fast.tools._verify import verify

__all__ = [
    "Comparison",
    "Cost",
    "Explanation",
    "Finding",
    "Overview",
    "Repacked",
    "Verification",
    "compare_speed",
    "explain",
    "explain_file",
    "repack",
    "verify",
]
_publish(globals())
