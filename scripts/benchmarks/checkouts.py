"""Chooses the checkout whose towers a process measures, so that two commits can be compared."""

import argparse
import importlib.util
import sys
from pathlib import Path

THIS = Path(__file__).resolve().parents[2]


def checkout(text: str) -> Path:
    """An argparse type. From a folder without towers, Python would silently import the installed one instead."""
    if not Path(text, "towers/__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of towers. Make one with `git worktree add`.")
    return Path(text).resolve()


def import_towers_from(folder: str | Path) -> None:
    """Call it before importing towers. `towers.check` stays this checkout's, so both commits run the same benchmark."""
    sys.path.insert(0, str(folder))
    spec = importlib.util.spec_from_file_location("towers.check", THIS / "towers/check/__init__.py")
    sys.modules["towers.check"] = importlib.util.module_from_spec(spec)
