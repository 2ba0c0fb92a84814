"""The path of a launch: its checks, the placement of its memory, and the plan that runs it."""
