"""The subcommands of `jaxquant`. Each has an `add_parser` and a `run`."""
