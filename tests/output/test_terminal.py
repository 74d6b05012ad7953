"""Job output to a terminal."""

import re
import termios

import pytest
from launching import GLOO


def test_workers_get_terminal_with_current_window_size(jobs, terminal):
    jobs.write_script(
        """
        import os, sys, time
        import torch
        columns = os.get_terminal_size()[0]
        print("\\x1b[32mgreen\\x1b[0m", [os.isatty(n) for n in range(3)], sys.stdout.isatty(), columns)
        while os.get_terminal_size()[0] != 77:
            time.sleep(0.02)
        """
    )
    terminal.start("--nproc-per-node=2", "train.py")
    terminal.wait_for_text("\x1b[32mgreen\x1b[0m [True, True, True] True 100\r\n", 2)
    terminal.resize(77)
    assert terminal.wait_for_exit() == 0


def test_progress_bar_is_redrawn_on_same_line(jobs, terminal):
    pytest.importorskip("tqdm")
    jobs.write_script("import tqdm\nfor _ in tqdm.trange(2, mininterval=0, disable=None):\n    input()")
    terminal.start("train.py")
    terminal.wait_for_text("0/2")
    terminal.send_keys("\n")
    terminal.wait_for_text("1/2")
    terminal.send_keys("\n")
    assert terminal.wait_for_exit() == 0
    assert re.search(r"\r100%\|█{40,}\| 2/2", terminal.text)


@pytest.mark.parametrize("imports", ["", "import torch\n"], ids=["fresh", "warm"])
def test_breakpoint_in_one_worker_opens_debugger(jobs, terminal, imports):
    jobs.write_script(
        imports, "import os\nloss = 21\nif os.environ['RANK'] == '1':\n    breakpoint()\n    print('resumed')"
    )
    terminal.start("--nproc-per-node=2", "train.py")
    terminal.wait_for_text("(Pdb rank 1) ")
    terminal.send_keys("p loss * 2\n")
    terminal.wait_for_text("42\r\n")
    terminal.wait_for_text("(Pdb rank 1) ", 2)
    terminal.send_keys("c\n")
    assert terminal.wait_for_exit() == 0
    assert "resumed" in terminal.text


def test_ctrl_c_stops_job_and_restores_terminal_echo(jobs, terminal):
    jobs.write_script("import time, tty\ntty.setcbreak(0)\nprint('ready')\ntime.sleep(600)")
    terminal.start("train.py")
    terminal.wait_for_text("ready")
    terminal.send_keys("\x03")
    assert terminal.wait_for_exit() == 130
    assert "Traceback" not in terminal.text
    assert termios.tcgetattr(terminal.device)[3] & termios.ECHO


def test_identical_tracebacks_are_shown_once(jobs, terminal):
    jobs.write_script(GLOO, "import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\ndist.barrier()\nprint(totl)")
    terminal.start("--nproc-per-node=3", "train.py")
    assert terminal.wait_for_exit() == 1
    assert terminal.text.count("Traceback") == 1, terminal.text
    assert "the same traceback as" in terminal.text
