"""Writes the figures in the docs from the files of `jaxquant bench --json`."""
