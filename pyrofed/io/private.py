"""Files and folders that only their owner may open."""

from __future__ import annotations

import os
from pathlib import Path

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
#: For a file that others are meant to read, as far as the umask lets them.
OPEN_FILE = 0o666
#: There a mode means nothing, and a file is as open as the folder that it was made in.
WINDOWS = os.name == "nt"


def open_with(mode: int, path: str | Path, flags: int) -> int:
    """An ``opener`` for `open`. A new file gets these permissions, before the umask."""
    descriptor = os.open(path, flags, mode)
    try:
        if WINDOWS and mode == PRIVATE_FILE:
            _admit_only_this_user(str(path), inherited=False)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def make_private(folder: Path) -> None:
    if WINDOWS:
        _admit_only_this_user(str(folder), inherited=True)
    else:
        folder.chmod(PRIVATE_FOLDER)


def _admit_only_this_user(path: str, inherited: bool) -> None:
    """And the system and its administrators, who can take any file, as root can."""
    import pywintypes
    import win32api
    import win32security as security

    try:
        token = security.OpenProcessToken(win32api.GetCurrentProcess(), security.TOKEN_QUERY)
        user, _ = security.GetTokenInformation(token, security.TokenUser)
        # In Windows' own notation: allow (A) full access (FA), also to what is inside (OICI),
        # and take nothing from the folder above (P).
        entries = "".join(
            f"(A;{'OICI' if inherited else ''};FA;;;{account})"
            for account in (security.ConvertSidToStringSid(user), "SY", "BA")
        )
        descriptor = security.ConvertStringSecurityDescriptorToSecurityDescriptor(
            f"D:P{entries}", security.SDDL_REVISION_1
        )
        security.SetFileSecurity(path, security.DACL_SECURITY_INFORMATION, descriptor)
    except pywintypes.error as error:
        cause = f"Windows cannot make it private ({error.strerror.rstrip('.')}). Use a local disk"
        raise OSError(None, cause, path) from error
