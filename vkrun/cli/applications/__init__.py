"""The subcommands in the form that takes `-- COMMAND`: they run an application under the layer."""
