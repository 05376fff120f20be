"""Runs a program as `python main.py < input` would."""

import os
import site
import sys


def main(source: bytes, stdin: bytes, files: dict[str, bytes]) -> None:
    with open("input", "wb") as file:
        file.write(stdin)
    with open("input", "rb") as file:
        os.dup2(file.fileno(), 0)
    os.remove("input")
    for name in list(files):
        with open(name, "wb") as file:
            file.write(files.pop(name))  # which frees the memory for the program
    try:
        load(source, "__main__")
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != "main.py":
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)


def load(source: bytes, name: str) -> dict:
    """Runs the program as the module `name`, and gives its globals."""
    with open("main.py", "wb") as file:
        file.write(source)
    site.setquit()
    sys.argv = ["main.py"]
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = "main.py"
    exec(compile(source, "main.py", "exec"), vars(module))
    return vars(module)
