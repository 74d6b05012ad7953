"""pdb in workers, on a real pseudo-terminal."""

import re

import psutil
import pytest
from launching import GLOO

UP_ARROW, CTRL_C = "\x1b[A", "\x03"
SCRIPT_END = "dist.barrier()\nprint('done', rank)\ndist.destroy_process_group()\n"


def list_prompt_ranks(terminal):
    return [int(rank) for rank in re.findall(r"\(Pdb rank (\d+)\) ", terminal.text)]


@pytest.mark.parametrize("flags", [[], ["--tee=3", "--warm-start=off"]])
def test_each_rank_acquires_the_terminal_with_line_editing(jobs, terminal, flags):
    terminal.start("--nproc-per-node=3", *flags, jobs.write_script(GLOO, "breakpoint()\nx = 1\n", SCRIPT_END))
    served_ranks = []
    for index in range(3):
        terminal.wait_for_text("(Pdb rank", 3 * index + 1)
        served_ranks.append(rank := list_prompt_ranks(terminal)[-1])
        terminal.send_keys("p 1000 + rank\n")
        terminal.wait_for_text("(Pdb rank", 3 * index + 2)
        terminal.send_keys(UP_ARROW + "\n")
        terminal.wait_for_text("(Pdb rank", 3 * index + 3)
        assert terminal.text.count(f"{1000 + rank}\r\n") == 2
        terminal.send_keys("c\n")
    assert terminal.wait_for_exit() == 0
    assert sorted(served_ranks) == [0, 1, 2]
    assert "rankrun:" not in terminal.text


def test_step_blocked_on_another_rank_releases_the_terminal_to_it(jobs, terminal):
    terminal.start("--nproc-per-node=2", jobs.write_script(GLOO, "import pdb; pdb.set_trace()\n", SCRIPT_END))
    terminal.wait_for_text("(Pdb rank")
    first_rank = list_prompt_ranks(terminal)[0]
    terminal.send_keys("until 8\n")
    terminal.wait_for_text(f"(Pdb rank {1 - first_rank})")
    terminal.send_keys("c\n")
    terminal.wait_for_text(f"(Pdb rank {first_rank})", 2)
    terminal.send_keys("c\n")
    assert terminal.wait_for_exit() == 0


def test_ctrl_c_is_forwarded_to_pdb_and_quit_terminates_the_job_cleanly(jobs, terminal):
    script = jobs.write_script(GLOO, "if rank:\n    breakpoint()\n", SCRIPT_END)
    terminal.start("--nproc-per-node=3", "--max-restarts=2", script)
    terminal.wait_for_text("(Pdb rank")
    terminal.send_keys("p 6 * 7\n")
    terminal.wait_for_text("(Pdb rank", 2)
    # Python misses a Ctrl-C that arrives after it prints the prompt and before it blocks on input.
    worker = psutil.Process(terminal.job.report["attempts"][0]["ranks"][list_prompt_ranks(terminal)[0]]["pid"])
    terminal.job.wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING)
    terminal.send_keys(CTRL_C)
    terminal.wait_for_text("--KeyboardInterrupt--")
    terminal.wait_for_text("(Pdb rank", 3)
    terminal.send_keys("q\n")
    assert terminal.wait_for_exit() == 130
    assert len(set(list_prompt_ranks(terminal))) == 1
    assert "Traceback" not in terminal.text
    assert (terminal.job.cause["case"], len(terminal.job.report["attempts"])) == ("debugger-quit", 1)


FAILING_SCRIPT = """
    def work(batch):
        secret = 4000 + rank
        if rank == 1:
            raise ValueError("injected")
        dist.barrier()
    try:
        work([])
    finally:
        dist.destroy_process_group()
        time.sleep(rank == 1)
    """


def test_post_mortem_opens_only_the_root_cause_rank(jobs, terminal):
    terminal.start("--nproc-per-node=3", "--pdb", "--max-restarts=1", jobs.write_script(GLOO, FAILING_SCRIPT))
    terminal.wait_for_text("(Pdb rank 1) ")
    terminal.send_keys("p secret\n")
    terminal.wait_for_text("4001")
    terminal.send_keys("q\n")
    assert terminal.wait_for_exit() == 1
    assert set(list_prompt_ranks(terminal)) == {1}
    assert (terminal.job.cause["ranks"], len(terminal.job.report["attempts"])) == ([1], 1)


def test_post_mortem_does_not_block_a_job_without_a_terminal(jobs):
    job = jobs.run("--nproc-per-node=2", "--pdb", jobs.write_script(GLOO, FAILING_SCRIPT))
    assert (job.exit_code, job.cause["ranks"]) == (1, [1])
    job = jobs.run("--pdb", jobs.write_script("import os\nos.abort()\n"))
    assert "this failure has none" in job.stderr
