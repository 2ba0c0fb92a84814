"""VKRUN_CAPTURE_LIMIT: how much one capture may store."""

import os
import re

from vkrun.base.errors import InputError, quoted


def capture_limit_mib() -> str | None:
    """Return the limit as the user has spelled it, or None if there is none."""
    limit = os.environ.get("VKRUN_CAPTURE_LIMIT") or None
    if limit and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", limit):
        raise InputError(f"VKRUN_CAPTURE_LIMIT is {quoted(limit)}; it must be a number of MiB")
    return limit
