"""The command line: parsing and printing.

Each command imports the compiler inside its body, so that `--help` answers at once.
"""

from tensorkiln.cli.application import main

__all__ = ["main"]
