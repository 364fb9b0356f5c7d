"""Programs that measure raylrl's speed, learning and memory, or try its recovery from faults. README.md lists them.

The programs are sorted into folders by kind. Each also runs without its folder's name, so that
`python -m benchmarks.rows` is `python -m benchmarks.components.rows`. Imports always use the full name.
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]
"""The root of the repository."""

# Python looks for a package's modules in every folder of its `__path__`. This is what makes the short names work.
for folder_name in ("components", "memory", "speed", "trials"):
    __path__.append(str(ROOT / "benchmarks" / folder_name))
