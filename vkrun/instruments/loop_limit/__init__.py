"""All that deals with a driver which silently stops long loops.

Old versions of lavapipe allow an invocation 65,535 iterations for all its loops together. After
that, every loop ends after one iteration. `guard` fails each launch where that happens, `check`
makes a finding of it under the sanitizer, and `probe` measures the limit.
"""

LIMIT = 65_535
LOOP_BUDGET = 60_000  # For the long loops of vkrun's own kernels. Their short ones get the others.
# The words of the guard's log. Its loop reads COUNT from there, and so cannot be unrolled.
KERNEL_WORD, COUNT_WORD = 0, 1
COUNT = 3
