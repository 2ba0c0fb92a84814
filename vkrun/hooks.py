"""How a higher layer hears from a lower one, which may not import it."""

from collections.abc import Callable
from typing import Any

# Each is called with every Device that is opened.
device_opened: list[Callable[[Any], None]] = []
