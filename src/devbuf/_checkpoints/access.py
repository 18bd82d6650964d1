"""Gives a new file the permissions of those that it replaces, so that access never widens."""

from __future__ import annotations

import contextlib
import errno
import functools
import operator
import os
import stat
from collections.abc import Iterable
from pathlib import Path

_ACL = "system.posix_acl_access"
_OWNER_ONLY = 0o700


def inherit_access(drafts: Iterable[Path], olds: Iterable[Path]) -> None:
    """Each draft allows what every old file allows. With no old file it keeps the usual mode."""
    facts, acls = [], set()
    for old in olds:
        with contextlib.suppress(FileNotFoundError):  # another save may have deleted it
            if old.is_file():
                acls.add(_acl_of(old))
                facts.append(old.stat())
    if not facts:
        return
    mode = functools.reduce(operator.and_, (stat.S_IMODE(it.st_mode) for it in facts))
    if len(acls) > 1 or len({it.st_gid for it in facts}) > 1:
        mode, acls = mode & _OWNER_ONLY, {None}
    acl = acls.pop()
    for draft in drafts:
        _apply(draft, facts[0], mode, acl)


def _apply(draft: Path, old: os.stat_result, mode: int, acl: bytes | None) -> None:
    # Only a member may give a file to a group, and only root to another user.
    for owners in [(-1, old.st_gid), (old.st_uid, -1)]:
        with contextlib.suppress(OSError):
            os.chown(draft, *owners)
    if draft.stat().st_gid != old.st_gid:
        # The group's bits now apply to other people, and the old group counts among the others.
        for_all = 0 if acl else mode & mode >> 3 & 0o7
        mode, acl = mode & _OWNER_ONLY | for_all << 3 | for_all, None
    if acl:
        try:
            os.setxattr(draft, _ACL, acl)
        except OSError:  # without the ACL, its mask would become the group's own access
            mode &= _OWNER_ONLY
    elif _acl_of(draft):  # which came from the folder's default ACL
        os.removexattr(draft, _ACL)
    if stat.S_IMODE(draft.stat().st_mode) != mode:
        draft.chmod(mode)


def _acl_of(path: Path) -> bytes | None:
    try:
        return os.getxattr(path, _ACL)
    except OSError as problem:
        if problem.errno in (errno.ENODATA, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
            return None
        raise
