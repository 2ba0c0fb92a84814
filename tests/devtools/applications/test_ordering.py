"""The tracker of barriers against a search of the graph of all dependencies, and sets of bytes."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from vkrun.devtools.applications import barriers
from vkrun.devtools.applications.model.ordering import OrderTracker
from vkrun.devtools.applications.model.sync_steps import (
    COMPUTE,
    BarrierStep,
    BoundUse,
    DispatchStep,
    SignalStep,
    WaitStep,
)

SHADER, TRANSFER, EVERYTHING, WRITE = 0x800, 0x1000, 0x10000, 0x40  # Vulkan's own bits.
MEMORY, QUEUES = object(), (1, 2)
RANGES = st.sampled_from([range(a, b) for a, b in itertools.combinations(range(4), 2)])
STAGES = st.sampled_from([SHADER, TRANSFER, EVERYTHING])
QUEUE = st.sampled_from(QUEUES)
OPERATIONS = st.one_of(
    *[st.tuples(st.just("dispatch"), QUEUE, RANGES, st.booleans())] * 2,
    st.tuples(st.just("barrier"), QUEUE, STAGES, STAGES, st.booleans(), st.none() | RANGES),
    st.tuples(st.just("signal"), QUEUE),
    st.tuples(st.just("wait"), QUEUE, STAGES),  # For the last signal.
    st.tuples(st.just("idle"), QUEUE),
)


def meet(one, other):
    return EVERYTHING in (one, other) or one == other


def is_ordered(operations, first, last, byte):
    """Follow what is known of one access to one byte, from each operation to the next."""
    _, queue, _, writes = operations[first]
    behind = {each: set() for each in QUEUES}  # The stages that come after it.
    covered, is_signalled = {queue}, False  # The queues whose signals come after it.
    for name, on, *rest in operations[first + 1 : last]:
        if name == "barrier":
            source, destination, flushes, span = rest
            is_visible = not writes or (flushes and (span is None or byte in span))
            is_direct = on == queue and meet(source, SHADER) and is_visible
            if is_direct or any(meet(source, each) for each in behind[on]):
                behind[on].add(destination)
        elif name == "signal":
            is_signalled = on in covered
        elif name == "wait" and is_signalled:
            covered.add(on)
            behind[on].add(rest[0])
        elif name == "idle" and on in covered:
            return True
    return any(meet(SHADER, each) for each in behind[operations[last][1]])


def candidates_of(operations):
    found, signals = [], 0
    tracker = OrderTracker(found)
    for number, (name, queue, *rest) in enumerate(operations):
        if name == "dispatch":
            use = BoundUse(MEMORY, rest[0].start, rest[0].stop, rest[1], COMPUTE)
            tracker.add_step(queue, DispatchStep(number, [use]))
        elif name == "barrier":
            ranges = rest[3] and [(MEMORY, rest[3].start, rest[3].stop)]
            tracker.add_step(queue, BarrierStep.of(0, rest[0], WRITE * rest[2], rest[1], ranges))
        elif name == "signal":
            tracker.on_semaphore(signals := signals + 1, True, 0)
            tracker.add_step(queue, SignalStep(signals, 1))
        elif name == "wait" and signals:
            tracker.add_step(queue, WaitStep(signals, 1, rest[0]))
        elif name == "idle":
            tracker.add_step(queue, SignalStep(0, 0))  # So that the tracker knows the queue.
            tracker.on_saw_idle(queue)
        tracker.end_submit(queue, 0)
    return pairs_of(found)


def pairs_of(found):
    return {
        (earlier, each.later, byte)
        for each in found
        for earlier in each.earlier[: each.earlier_count]
        for byte in range(each.start, each.end)
    }


@settings(max_examples=500)
@given(st.lists(OPERATIONS, min_size=4, max_size=14))
def test_the_candidates_are_the_conflicts_that_nothing_orders(operations):
    dispatches = [(n, each) for n, each in enumerate(operations) if each[0] == "dispatch"]
    assert candidates_of(operations) == {
        (first, last, byte)
        for (first, one), (last, other) in itertools.combinations(dispatches, 2)
        for byte in {*one[2]} & {*other[2]}
        if (one[3] or other[3]) and not is_ordered(operations, first, last, byte)
    }


def test_a_wait_may_be_submitted_before_its_signal():
    """No CPU driver has two queues, on which a program could do so."""
    write = BoundUse(MEMORY, 0, 1, True, COMPUTE)
    for value, expected in (1, {(1, 2, 0)}), (2, set()):
        tracker = OrderTracker(found := [])
        tracker.on_semaphore(7, True, 0)
        steps = {
            2: [WaitStep(7, value, EVERYTHING), DispatchStep(2, [write])],
            1: [SignalStep(7, 1), DispatchStep(1, [write]), SignalStep(7, 2)],
        }
        for queue, listed in steps.items():
            for step in listed:
                tracker.add_step(queue, step)
            tracker.end_submit(queue, 0)
        assert pairs_of(found) == expected


def test_work_that_waits_for_a_signal_from_outside_is_still_judged():
    tracker, write = OrderTracker(found := []), BoundUse(MEMORY, 0, 1, True, COMPUTE)
    tracker.on_semaphore(7, True, 0)
    for step in WaitStep(7, 5, EVERYTHING), DispatchStep(1, [write]), DispatchStep(2, [write]):
        tracker.add_step(1, step)
    tracker.end_submit(1, 9)
    tracker.on_saw_fence(9)
    assert pairs_of(found) == {(1, 2, 0)}


def test_many_dispatches_with_no_barrier_make_few_candidates():
    tracker, write = OrderTracker(found := []), BoundUse(MEMORY, 0, 9, True, COMPUTE)
    for number in range(5000):
        tracker.add_step(1, DispatchStep(number, [write]))
    tracker.end_submit(1, 0)
    assert len(found) == 4999 and barriers.dispatches_in(found) == set(range(5000))


SPANS = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)), max_size=8)


def bytes_in(runs):
    return [byte for start, end in runs for byte in range(start, end)]


@given(SPANS, SPANS)
def test_unions_and_intersections_of_runs(one, other):
    runs = [barriers.unite([np.array([[a, a + n]]) for a, n in spans]) for spans in (one, other)]
    sets = [{*bytes_in((a, a + n) for a, n in spans)} for spans in (one, other)]
    assert bytes_in(runs[0]) == sorted(sets[0])
    assert bytes_in(barriers.intersect(*runs)) == sorted(sets[0] & sets[1])
