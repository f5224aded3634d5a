"""Puts each script together from the files in `lua/`."""

import hashlib
import re
from importlib.resources import files
from typing import NamedTuple

_SHARED = ("keys", "writes", "states", "moves")
_DISPATCH = "return operations[ARGV[1]](unpack(cmsgpack.unpack(ARGV[2])))\n"


class Script(NamedTuple):
    source: bytes
    sha: bytes


def _script(*parts: str, runs_when_full: bool = True) -> dict[str, Script]:
    """The script that ends with these files, under the name of each operation in it."""
    folder = files(__package__) / "lua"
    body = "".join((folder / f"{part}.lua").read_text("utf-8") for part in (*_SHARED, *parts))
    flags = " flags=allow-oom" if runs_when_full else ""
    source = f"#!lua{flags}\n{body}{_DISPATCH}".encode()
    script = Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())
    return dict.fromkeys(re.findall(r"^function operations\.(\w+)", body, re.MULTILINE), script)


SCRIPTS = {
    **_script("push", runs_when_full=False),
    **_script("upkeep", "claim"),
    **_script("upkeep", "settle"),
    **_script("upkeep", "control"),
    **_script("upkeep", "inspect"),
    **_script("upkeep", "gates"),
    **_script("meta"),
}
