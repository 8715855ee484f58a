"""Passing this process's settings to the children that `multiprocessing` starts without a fork.

`multiprocessing` copies the `_config` of the current process into each new `Process`, and pickles
it under `spawn` and `forkserver`. A child imports h5fast for that only if there is a setting.
"""

import multiprocessing
from collections.abc import Callable
from typing import Any

type Call = tuple[Callable[..., object], tuple[Any, ...]]

_settings: dict[str, Callable[[], Call]] = {}


class _Settings:
    def __reduce__(self) -> tuple[Any, ...]:
        calls = [get_call() for get_call in list(_settings.values())]
        return (_apply_calls, (calls,)) if calls else (tuple, ())


def register_setting(name: str, get_call: Callable[[], Call] | None) -> None:
    """Have each child run the call that `get_call` returns as the child starts. None cancels it."""
    if get_call is None:
        _settings.pop(name, None)
    else:
        _settings[name] = get_call
    multiprocessing.current_process()._config["h5fast"] = _Settings()  # type: ignore[attr-defined]


def _apply_calls(calls: list[Call]) -> _Settings:
    for function, arguments in calls:
        function(*arguments)
    return _Settings()
