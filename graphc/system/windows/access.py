"""Who may change a file, by its owner and its access control list."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from ctypes import byref, c_int32, c_uint32, c_void_p, c_wchar_p
from functools import cache
from pathlib import Path

from graphc.system.windows.api import advapi32, declared, kernel32, require

_OWNER, _ACCESS_LIST = 1, 4  # parts of a security descriptor
_FILE_OBJECT, _TOKEN_USER, _THIS_PROCESS_TOKEN = 1, 1, -4
_LARGEST_DESCRIPTOR = 1 << 17
_ALLOWS, _DENIES, _INHERIT_ONLY = 0, 1, 8
# To write, append, delete a child, delete, change the list or the owner; and generic rights to do so.
_CHANGES = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# The system and the administrators, who are as root is, and two names for the file's owner.
_TRUSTED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"}
_SANDBOXES = "S-1-15-"  # these give an app nothing that its user lacks

_security_of = declared(advapi32.GetSecurityInfo, c_uint32, c_void_p, c_int32, c_uint32, *[c_void_p] * 5)
_about_token = declared(
    advapi32.GetTokenInformation, c_int32, c_void_p, c_int32, c_void_p, c_uint32, c_void_p
)


def _text_of(identifier: c_void_p) -> str:
    text = c_wchar_p()
    require(advapi32.ConvertSidToStringSidW(identifier, byref(text)))
    try:
        return text.value or ""
    finally:
        kernel32.LocalFree(text)


@cache
def _this_user() -> str:
    record = (c_void_p * 16)()  # a pointer to the identifier, and room for that
    require(_about_token(_THIS_PROCESS_TOKEN, _TOKEN_USER, record, ctypes.sizeof(record), byref(c_uint32())))
    return _text_of(c_void_p(record[0]))


def _writers(access_list: c_void_p) -> Iterator[str]:
    entry, number = c_void_p(), 0
    while advapi32.GetAce(access_list, number, byref(entry)) and entry.value:
        kind, flags, _, rights = struct.unpack("<BBHI", ctypes.string_at(entry, 8))
        if kind != _DENIES and rights & _CHANGES and not flags & _INHERIT_ONLY:
            yield _text_of(c_void_p(entry.value + 8)) if kind == _ALLOWS else "whoever meets a condition"
        number += 1


def is_private(handle: int) -> bool:
    """Whether only this user can change the open file or folder. With no list, as on FAT, anyone can."""
    owner, access_list, whole = c_void_p(), c_void_p(), c_void_p()
    parts = byref(owner), None, byref(access_list), None, byref(whole)
    if _security_of(handle, _FILE_OBJECT, _OWNER | _ACCESS_LIST, *parts):
        return False
    try:
        if not (owner and access_list):
            return False
        others = {_text_of(owner), *_writers(access_list)} - _TRUSTED - {_this_user()}
        return all(name.startswith(_SANDBOXES) for name in others)
    finally:
        kernel32.LocalFree(whole)


def copy_list(source: Path, target: Path) -> None:
    """As far as the file system has such lists."""
    descriptor = ctypes.create_string_buffer(_LARGEST_DESCRIPTOR)
    if advapi32.GetFileSecurityW(str(source), _ACCESS_LIST, descriptor, len(descriptor), byref(c_uint32())):
        advapi32.SetFileSecurityW(str(target), _ACCESS_LIST, descriptor)
