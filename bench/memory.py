"""Measuring a script's peak memory in a process of its own."""

import json
import subprocess
import sys
import textwrap
from typing import Any

_PRELUDE = """
import json, sys, time, numpy as np, h5fast

def peak_mib():
    status = open("/proc/self/status").read()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024

imported = peak_mib()
found = {}
"""


def measured(script: str, *arguments: object) -> dict[str, Any]:
    """What the script put into `found`, and as "mib" its peak above the bare import."""
    ending = "\nprint(json.dumps(found | {'mib': peak_mib() - imported}))"
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script) + ending]
    done = subprocess.run([*command, *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)
