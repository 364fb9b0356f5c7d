"""Runs the command line, so that `python -m raylrl` does the same as `raylrl`."""

from raylrl.commands.cli import main

raise SystemExit(main())
