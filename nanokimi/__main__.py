"""The `nanokimi` command: runs a top-level script from any folder."""

import runpy
import sys

from nanokimi import _ROOT

SCRIPTS = ("train", "sample", "prepare", "compare", "bench", "export")


def main() -> None:
    usage = f"usage: nanokimi {{{','.join(SCRIPTS)}}} [--help] ..."
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        return print(usage)
    if name not in SCRIPTS:
        sys.exit(f"error: there is no command {name!r}\n{usage}")
    sys.path.insert(0, str(_ROOT))
    module = "nanokimi.export" if name == "export" else name
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
