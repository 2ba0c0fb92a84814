"""What can be learnt of a module without running it. `facts.Analysis` shares the results."""
