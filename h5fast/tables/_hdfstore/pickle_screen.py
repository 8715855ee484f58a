"""Looks a pickle over before Python's unpickler sees it.

Restricting globals stops code from running, but a few bytes of plain opcodes can still do harm:
a length or a memo index makes the unpickler allocate that much, and a nested tuple used as a key
overflows the C stack, or takes for ever, when it is hashed. Huge integers as keys can all be given
one hash.
"""

import pickletools
import re
from collections.abc import Iterator
from pickle import UnpicklingError

from h5fast.tables._errors import RefusedPickleError

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_REFUSED = {
    *("EMPTY_SET", "ADDITEMS", "FROZENSET", "BYTEARRAY8", "NEXT_BUFFER", "READONLY_BUFFER"),
    *("EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID", "DUP", "POP", "POP_MARK"),
}
# What users would call the values that need them.
_MADE_BY = {
    "EMPTY_SET": "a set",
    "FROZENSET": "a set",
    "BYTEARRAY8": "a numpy array or a bytearray",
}
# The most bytes that an opcode takes to spell a 64-bit integer.
_INTEGER_BYTES = {"INT": 22, "LONG": 22, "LONG1": 10, "LONG4": 13}
_HASHING = {"DICT", "SETITEM", "SETITEMS"}
_PUTS = {"PUT", "BINPUT", "LONG_BINPUT"}
_GETS = {"GET", "BINGET", "LONG_BINGET"}

# Nearly all of a pickled column is short strings, numbers and references to them. This passes
# over any number of those at the speed of C.
_SHORT_TEXT = b"|".join(re.escape(bytes([size])) + b".{%d}" % size for size in range(256))
_HARMLESS = re.compile(
    rb"(?:[\x8cUC](?:%s)\x94?|[hKq].|[jJ].{4}|G.{8}|M..|[\x94N\x85-\x89()eat])*+" % _SHORT_TEXT,
    re.DOTALL,
)


def screen(data: bytes) -> None:
    """Raise unless the pickle loads in time and memory that are in proportion to its size."""
    has_keys = False
    for opcode, argument, end in _instructions(data, skip_harmless=True):
        if opcode.name in _REFUSED:
            needs = f"an object that needs the opcode {opcode.name}"
            raise RefusedPickleError(_MADE_BY.get(opcode.name, needs))
        if opcode.name in _PUTS and _number(opcode, argument) > end:
            raise UnpicklingError("a memo index is out of range")
        if opcode.name == "FRAME" and _number(opcode, argument) > len(data) - end:
            raise UnpicklingError("a frame is longer than the pickle")
        has_keys |= opcode.name in _HASHING
    if has_keys:
        _check_keys(data)


def _instructions(
    data: bytes, skip_harmless: bool
) -> Iterator[tuple[pickletools.OpcodeInfo, bytes, int]]:
    """Each opcode, its argument and where that ends. (`genops` fails on Python 2's strings.)"""
    end = 0
    while True:
        if skip_harmless and (harmless := _HARMLESS.match(data, end)):
            end = harmless.end()
        if end >= len(data) or data[end] not in _OPCODES:
            raise UnpicklingError(f"no opcode at byte {end}")
        opcode = _OPCODES[data[end]]
        if opcode.name == "STOP":
            return
        start = end + 1
        size = opcode.arg.n if opcode.arg else 0
        if size == pickletools.UP_TO_NEWLINE:
            end = data.index(b"\n", start) + 1
            if opcode.arg is pickletools.stringnl_noescape_pair:
                end = data.index(b"\n", end) + 1
        elif size in _LENGTH_WIDTHS:
            end = start + _LENGTH_WIDTHS[size]
            end += int.from_bytes(data[start:end], "little")
        else:
            end = start + size
        yield opcode, data[start:end], end


def _number(opcode: pickletools.OpcodeInfo, argument: bytes) -> int:
    return int(argument) if opcode.proto == 0 else int.from_bytes(argument, "little")


def _check_keys(data: bytes) -> None:
    """Follow the types on the stack, to see that no key is a tuple or a huge integer."""
    stack: list[pickletools.StackObject] = []
    memo: dict[int, pickletools.StackObject] = {}
    for opcode, argument, _ in _instructions(data, skip_harmless=False):
        if opcode.name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif opcode.name in _PUTS:
            memo[_number(opcode, argument)] = stack[-1]
        elif opcode.name in _GETS:
            stack.append(memo[_number(opcode, argument)])
        elif len(argument) > _INTEGER_BYTES.get(opcode.name, len(argument)):
            stack.append(pickletools.pytuple)  # As bad a key.
        else:
            operands = opcode.stack_before
            items = []
            if pickletools.markobject in operands:
                while (item := stack.pop()) is not pickletools.markobject:
                    items.append(item)
                operands = operands[: operands.index(pickletools.markobject)]
            taken = [stack.pop() for _ in operands]
            keys = taken[1:2] if opcode.name == "SETITEM" else items[1::2]
            if opcode.name in _HASHING and pickletools.pytuple in keys:
                raise RefusedPickleError("a dict with tuples or huge integers as keys")
            # These leave their first operand in place, whatever its type is said to be.
            keeps = opcode.name in ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "BUILD")
            stack.extend(taken[-1:] if keeps else opcode.stack_after)
