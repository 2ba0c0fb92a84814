"""Making a case of version 1 mean what it meant when it was stored.

Some steps depend on the kernel, so they are taken once that is loaded.
"""

from collections.abc import Sequence

from vkrun.cases.case import Case, Step
from vkrun.cases.naming import split_prefix
from vkrun.executable import Result


def with_shared_results(case: Case, step: Step, results: Sequence[Result]) -> Step:
    """Return the step with an argument for each result that version 1 wrote to an input.

    There, any result that updated a tensor had no argument. It now gets the memory of that input.
    """
    trailing = [each for each in results if not each.is_in_place]
    if case.version > 1 or not trailing:
        return step
    kept = [each.argument for each in trailing if each.updates is None]
    moved = {str(old): new for old, new in enumerate(kept, trailing[0].argument)}

    def renumbered(text: str) -> str:
        key, value = split_prefix(text)
        return f"{moved[key]}:{value}" if key in moved else text

    shared = [f"{x.argument}:%{x.updates}" for x in trailing if x.updates is not None]
    return step._replace(
        args=(*map(renumbered, step.args), *shared), expect=(*map(renumbered, step.expect),)
    )


def keeps_its_guessed_grid(case: Case) -> bool:
    """Whether a case without a grid gets the guess unchecked. Its results came from that."""
    return case.version == 1
