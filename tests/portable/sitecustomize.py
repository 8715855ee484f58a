"""Hides what only Linux has from h5fast and its tests, so that they act as they would on macOS.

`make portable` puts this folder on PYTHONPATH, and so every Python process starts with this file.
Other packages were built for Linux, and still see all of it.
"""

import builtins
import errno
import fcntl
import functools
import io
import os
import re
import sys
import sysconfig

NAMES = re.compile(
    r"sched_[gs]etaffinity|posix_f\w+|POSIX_FADV_\w+|\w+xattr|copy_file_range"
    r"|fdatasync|pipe2|pidfd_open|O_(DIRECT|NOATIME|PATH|TMPFILE)"
)
PATHS = re.compile(r"/proc/(self|\d+)/|/sys/")
STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen", __file__)


def is_asked_by_us():
    """Whether the nearest caller outside the standard library is h5fast or a test."""
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if "/site-packages/" in file:
            return "/site-packages/h5fast/" in file
        if not file.startswith(STANDARD_LIBRARY):
            return True
        frame = frame.f_back
    return False


def hide_names():
    hidden = {name: vars(os).pop(name) for name in dir(os) if NAMES.fullmatch(name)}
    os.__all__ = [name for name in os.__all__ if name not in hidden]

    def look_up(name):
        # The standard library was built for Linux too, and may use these names for anyone.
        by_library = sys._getframe(1).f_code.co_filename.startswith(STANDARD_LIBRARY)
        if name not in hidden or (not by_library and is_asked_by_us()):
            raise AttributeError(f"module 'os' has no attribute '{name}'")
        return hidden[name]

    os.__getattr__ = look_up


def hide_paths(function):
    def call(*arguments, **options):
        if arguments and PATHS.match(str(arguments[0])) and is_asked_by_us():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), arguments[0])
        return function(*arguments, **options)

    return functools.update_wrapper(call, function)


def imitate_f_getpath():
    """macOS names an open file through fcntl, where Linux has /proc."""
    control, readlink = fcntl.fcntl, os.readlink
    fcntl.F_GETPATH = 50

    def call(descriptor, command, argument=0):
        if command != fcntl.F_GETPATH:
            return control(descriptor, command, argument)
        return readlink(b"/proc/self/fd/%d" % descriptor).ljust(len(argument), b"\0")

    fcntl.fcntl = call


# h5fast takes an error that passed through a stranger's code for a signal handler's.
__name__ = "site"
hide_names()
imitate_f_getpath()
builtins.open = io.open = hide_paths(io.open)
os.listdir, os.lstat, os.readlink = map(hide_paths, (os.listdir, os.lstat, os.readlink))
