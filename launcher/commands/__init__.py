"""The commands' arguments and output, in one module for each group of commands.

`cli` registers each `<name>_command` function, whose docstring is its --help text. The functions import heavy
libraries only when they run, so that --help stays fast. `arguments` holds what several commands share.
"""
