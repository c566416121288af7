"""One thin module per command, each with `add_arguments(parser)` and `run(args) -> exit status`.

A command may also define `preprocess_argv(argv, flags)`, which rewrites its arguments before they
are parsed. A command group defines `COMMANDS = {name: (summary, command)}` instead, where `command`
is a module name or any object with those functions.

A module imports the other packages inside `run`, so that `--help` is fast.
"""
