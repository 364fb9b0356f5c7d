"""The `raylrl` command line and the Python entry points. `cli.py` lists each command with the module that runs it."""
