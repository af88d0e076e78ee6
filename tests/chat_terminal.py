"""Types at `rotary chat` through a pseudo-terminal: python tests/chat_terminal.py ROTARY

What reached the model is known from the count of prompt tokens that each answer reports.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import termios
from pathlib import Path

import pexpect

ROTARY = str(Path(sys.argv[1]).resolve())
FIXTURES = Path(__file__).parent / "fixtures"
LEFT, UP, CTRL_C = "\x1b[D", "\x1b[A", "\x03"
# The editor asks for bracketed paste whenever it starts to read.
READING = "\x1b[?2004h"
COUNT = r"\[(\d+) prompt tokens"


def pasted(text: str) -> str:
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for part in ("models/chat", "tokenizers/byte-level"):
            shutil.copytree(FIXTURES / part, folder, dirs_exist_ok=True)
        flags = ["-m", folder, "-n", "1", "--max-length", "8000"]
        chat = pexpect.spawn(ROTARY, ["chat", *flags], encoding="utf-8", env=os.environ | {"TERM": "xterm"})
        chat.timeout = 120

        def press(keys: str) -> None:
            chat.expect_exact(READING)
            chat.send(keys)

        def check(keys: str, turn: str) -> None:
            press(keys + "\r")
            chat.expect(COUNT)
            command = [ROTARY, "generate", *flags, "--no-stdin", "-p", turn]
            alone = subprocess.run(command, capture_output=True, text=True, check=True)
            assert chat.match[1] == re.search(COUNT, alone.stderr)[1], repr(turn[:40])
            press("/reset\r")

        check(f"qz{LEFT}é", "qéz")
        check(UP + UP, "qéz")
        check(pasted("one\ntwo\n/exit"), "one\ntwo\n/exit")
        press("dropped" + CTRL_C)
        check("q\x16\nz", "q\nz")
        check(pasted("the sea " * 600), "the sea " * 600)
        press("/rest\r/typed\r")
        chat.expect_exact("no command /rest")
        chat.expect_exact("no command /typed")
        chat.expect_exact(READING)
        os.write(chat.child_fd, b"a\xff")
        chat.expect_exact("not UTF-8")
        press("/help\r")
        chat.expect_exact("/reset")

        chat.expect_exact(READING)
        terminal = os.dup(chat.child_fd)
        chat.kill(15)
        chat.expect(pexpect.EOF)
        assert termios.tcgetattr(terminal)[3] & termios.ECHO, "the terminal was left raw"
    print("the line editor passes")


if __name__ == "__main__":
    main()
