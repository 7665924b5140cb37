"""Runs the examples in a page of the manual."""

import contextlib
import re
import shlex
from pathlib import Path

from towers import cli

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^```(\w+)(?: (.+))?\n((?s:.*?))^```$", re.MULTILINE)


def run_page(name, folder, namespace=None):
    """Runs the fenced blocks of docs/NAME in order, in this process, inside `folder`. Returns Python's globals.

    ```python            is executed; the blocks of a page share their globals.
    ```yaml title=FILE   (any language) is saved as FILE.
    ```console           each `$ towers ...` line is run, and must exit 0, or N when it ends in `# exits N`.
    Other blocks, such as sh and text, and any block marked `no-run`, are only shown.
    """
    namespace = {"__name__": "manual", **(namespace or {})}
    page = ROOT / "docs" / name
    blocks = _BLOCK.findall(page.read_text(encoding="utf-8"))
    assert blocks, f"{name} has no examples"
    with contextlib.chdir(folder):
        for number, (language, note, body) in enumerate(blocks):
            if note.startswith("title="):
                Path(note.removeprefix("title=")).write_text(body, encoding="utf-8")
            elif language == "python" and note != "no-run":
                source = Path(f"_block_{number}.py").absolute()  # AutoGraph reads a function's source from its file.
                source.write_text(body, encoding="utf-8")
                exec(compile(body, source, "exec"), namespace)
            elif language == "console" and note != "no-run":
                _run_commands(body)
    return namespace


def _run_commands(body):
    for line in re.findall(r"^\$ towers (.*)", body.replace("\\\n", " "), re.MULTILINE):
        expected = re.search(r"# exits (\d+)$", line)
        assert cli.main(shlex.split(line, comments=True)) == (int(expected[1]) if expected else 0), line
