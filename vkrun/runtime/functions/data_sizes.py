"""Sizes that depend on data, such as how many elements `nonzero` finds.

A call is planned whole before it runs. So for each `Read` step, the dispatches that lead to its
value run beforehand, as a trial that changes no argument and no global.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from vkrun.base.errors import InputError, quoted
from vkrun.executable.sizes import SizeScope, Variable
from vkrun.runtime.functions import aliases
from vkrun.runtime.functions.call_plans import CallPlanner
from vkrun.runtime.functions.kernel_table import KernelTable
from vkrun.runtime.functions.unroller import Temporary, UnreadError, UnrolledDispatch, unroll


def read_sizes(
    planner: CallPlanner,
    kernels: KernelTable,
    arguments: Sequence[object],
    globals_: Mapping[int, object],
) -> dict[Variable, int]:
    """Return the value of each `Read` step in a call, which need not have room for its results."""
    convention, engine, known = planner.convention, kernels.device.engine, dict[Variable, int]()
    if engine.queue.recorders.current:
        name = quoted(convention.name)
        raise InputError(f"{name} cannot be recorded, since some of its sizes depend on data")
    inputs = arguments[: convention.input_count]
    given = convention.variables(inputs)
    while True:
        scope, complete = SizeScope(given | known), [*inputs]
        for result in (each for each in convention.results if not each.is_in_place):
            sizes = result.evaluate_sizes(scope) or [0] * len(result.sizes)
            shape = convention.result_shape(result, (max(size, 0) for size in sizes))
            complete.append(np.zeros(shape, convention.types[result.argument].dtype))
        try:
            unroll(
                convention.name, planner.steps, SizeScope(convention.variables(complete) | known)
            )
        except UnreadError as unread:
            wanted = {buffer: bytearray(16) for _, buffer in unread.reads}
            dispatches, written = _leading_to({*wanted}, unread.dispatches, kernels)
            plan = planner.trial_plan(dispatches, globals_)
            plan.memory.update({x: memoryview(y) for x, y in wanted.items()})
            plan.memory.update(
                {n: aliases.copy_of(x, engine) for n, x in globals_.items() if n in written}
            )
            plan.copied.update(n for n in range(len(inputs)) if n in written)
            plan.run(engine, complete, None, None)
            known |= {x: int(np.frombuffer(wanted[y], np.int64)[0]) for x, y in unread.reads}
        else:
            return known


def _leading_to(
    needed: set[int | Temporary],
    dispatches: Sequence[UnrolledDispatch],
    kernels: KernelTable,
) -> tuple[list[UnrolledDispatch], set[int | Temporary]]:
    """Return the dispatches on which some buffers depend, and all that those write."""
    kept, written = [], set()
    for each in reversed(dispatches):
        uses = zip(each.buffers, kernels.parameters_of(each.step), strict=True)
        outputs = {buffer for buffer, use in uses if use.written}
        if outputs & needed or not outputs:  # One that writes nothing is an assertion.
            kept.append(each)
            needed.update(each.buffers)
            written |= outputs
    return kept[::-1], written
