"""Following each device of an application: what to record, and reading it once it has run."""
