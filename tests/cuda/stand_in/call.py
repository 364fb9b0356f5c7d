"""The process that `Machine.call` starts. Its arguments are the file with the call, and the file for the result."""

import faulthandler
import pickle
import sys
from pathlib import Path

from raylrl.imports import gc_paused_for_imports

if __name__ == "__main__":
    faulthandler.enable()
    with gc_paused_for_imports():
        function, arguments, options = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_bytes(pickle.dumps(function(*arguments, **options)))
