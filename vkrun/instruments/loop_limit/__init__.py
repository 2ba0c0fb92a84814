"""All that deals with a driver which silently stops long loops.

Old versions of lavapipe allow an invocation 65,535 iterations for all its loops together. After
that, every loop ends after one iteration. All versions wait at a barrier that no lane reaches, so a
subgroup that loops past one more often than the others is abandoned when those end. `guard` fails
each launch where either happens, `check` makes a finding of the limit under the sanitizer, and
`probe` measures it.
"""

LIMIT = 65_535
LOOP_BUDGET = 60_000  # For the long loops of vkrun's own kernels. Their short ones get the others.
# The words of the guard's log. Its loop reads COUNT from there, and so cannot be unrolled.
KERNEL_WORD, COUNT_WORD = 0, 1
ABANDONED = 1 << 31  # Added to the kernel's number, if that is the fault.
COUNT = 3
# Then come the slots: a workgroup that counts its arrivals holds one while it runs. Each has a word
# for its owner and one for the count. Lavapipe runs at most 32 workgroups at a time.
FIRST_SLOT, SLOTS = 2, 64
LOG_WORDS = FIRST_SLOT + 2 * SLOTS
