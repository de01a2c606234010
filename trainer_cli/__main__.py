"""The `trainer` program, and `python -m trainer_cli`."""

import os
import sys


def run_program() -> None:
    """Run the command under a fixed `PYTHONHASHSEED`, unless the environment sets one.

    Otherwise `hash()` of a string and the order of a set of strings differ in each process, and so would the results
    of user code that depends on them. The interpreter reads the seed only at its start, so it is executed again.
    """
    if not os.environ.get("PYTHONHASHSEED") and sys.platform != "win32":
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})
    from trainer_cli.cli.main import main

    main()


if __name__ == "__main__":
    run_program()
