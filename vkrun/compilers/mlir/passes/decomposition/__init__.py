"""Passes that write out the ops that later stages do not know, in terms of simpler ones."""
