"""Building the `cf.assert` ops that check sizes, and the messages that later stages share."""

MARK = "vkrun.size_check"  # A kernel may leave out an assertion with this, if the host proves it.
OPERANDS_DISAGREE = "the operands of an op disagree on a size"
RESIZED = "a tensor cannot change its size in a loop or a branch"


def slice_message(axis: int) -> str:
    return f"a slice leaves dimension {axis} of its source"
