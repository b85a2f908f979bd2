"""The `codecjar` command line.

`main` is the entry point, and turns errors into messages. `commands` has the subcommands, which parse their
`options`, call a function in `codecjar.tools`, and show its result through `output` and `plots`.
"""
