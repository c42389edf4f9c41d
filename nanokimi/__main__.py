"""The `nanokimi` command: runs a top-level script from any folder."""

import runpy
import sys

from nanokimi.loader import ROOT

MODULES = {
    "train": "train",
    "sample": "sample",
    "evaluate": "nanokimi.evaluate",
    "plot": "nanokimi.plot",
    "inspect": "nanokimi.inspection",
    "prepare": "prepare",
    "compare": "compare",
    "bench": "bench",
    "check": "nanokimi.check",
    "export": "nanokimi.export",
}


def main() -> None:
    usage = f"usage: nanokimi {{{','.join(MODULES)}}} [--help] ..."
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        return print(usage)
    if name not in MODULES:
        sys.exit(f"error: there is no command {name!r}\n{usage}")
    sys.path.insert(0, str(ROOT))
    runpy.run_module(MODULES[name], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
