"""Merging of workers' output, with a simulated clock."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rankrun.output.merger import MAX_PENDING_BYTES, LineBuffer, LineMerger
from rankrun.output.tracebacks import TracebackDeduplicator

TRACEBACK = b'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n    f()\nValueError: x\n'
deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def merge_writes(writes, is_terminal=False):
    """Return the merged output. Each write is a rank, its data, and the delay in seconds before the next write."""
    output, now = bytearray(), 0.0
    merger, buffers = LineMerger(output.extend, is_terminal), [LineBuffer() for _ in range(3)]
    for rank, data, delay in writes:
        merger.feed(buffers[rank], data, now)
        next_write_time = now + delay
        while (now := merger.advance(now)) <= next_write_time:
            pass
        now = next_write_time
    merger.flush(now)
    return bytes(output)


def generate_writes(chunks, delays, rank_count=3):
    return st.lists(st.tuples(st.integers(0, rank_count - 1), chunks, st.sampled_from(delays)), max_size=30)


def label_writes(writes):
    """Replace each "x" with the rank that writes it, and encode the text."""
    return [(rank, text.replace("x", str(rank)).encode(), delay) for rank, text, delay in writes]


def concatenate_writes(writes):
    return b"".join(data for _, data, _ in writes)


@deterministic
@given(
    generate_writes(st.binary(max_size=9) | st.sampled_from([b"\r", b"\n", TRACEBACK]), [0, 0.1, 30], 1), st.booleans()
)
def test_output_of_single_worker_is_unchanged(writes, is_terminal):
    assert merge_writes(writes, is_terminal) == concatenate_writes(writes)


@deterministic
@given(generate_writes(st.text("x\n", max_size=6), [0, 0.01, 0.3]))
def test_lines_completed_before_timeout_are_intact_and_ordered(writes):
    writes = label_writes([*writes, *((rank, "x\n", 0) for rank in range(3))])
    lines = merge_writes(writes).splitlines()
    expected = [concatenate_writes(write for write in writes if write[0] == rank).splitlines() for rank in range(3)]
    assert sorted(lines) == sorted(line for rank_lines in expected for line in rank_lines)
    for rank in range(3):
        assert [line for line in lines if line[:1] == b"%d" % rank] == list(filter(None, expected[rank]))


@deterministic
@given(generate_writes(st.text("x\n\r", max_size=6), [0, 0.1, 30]), st.booleans())
def test_line_never_contains_text_of_two_workers(writes, is_terminal):
    writes = label_writes(writes)
    output = merge_writes(writes, is_terminal)
    assert all(len(set(line) - set(b"\r")) <= 1 for line in output.split(b"\n"))
    if not is_terminal:  # on a terminal, stale progress bar states are dropped
        assert sorted(output.replace(b"\n", b"")) == sorted(concatenate_writes(writes).replace(b"\n", b""))


def test_tracebacks_written_line_by_line_are_not_interleaved():
    writes = [(rank, line, 0.06) for line in TRACEBACK.splitlines(keepends=True) for rank in range(3)]
    assert merge_writes(writes) == TRACEBACK * 3


def test_buffering_of_partial_line_is_bounded():
    output = bytearray()
    merger = LineMerger(output.extend, is_terminal=False)
    merger.feed(LineBuffer(), bytes(MAX_PENDING_BYTES), 0)
    merger.advance(0)
    assert len(output) == MAX_PENDING_BYTES


def test_partial_line_blocks_full_buffer_only_briefly():
    output, partial_buffer, full_buffer = bytearray(), LineBuffer(), LineBuffer()
    merger = LineMerger(output.extend, is_terminal=False)
    merger.feed(partial_buffer, b"loading...", 0)
    merger.advance(0.5)
    merger.feed(full_buffer, b"x\n" * MAX_PENDING_BYTES, 0.5)
    merger.advance(2)
    assert output == b"loading...\n" + b"x\n" * MAX_PENDING_BYTES


def test_duplicate_traceback_is_omitted_only_on_terminal():
    duplicates = []
    deduplicator = TracebackDeduplicator(lambda rank, first_rank: duplicates.append((rank, first_rank)))
    other_traceback = TRACEBACK.replace(b"x", b"y")
    chunks = [TRACEBACK, TRACEBACK + b"bye\n", other_traceback]
    outputs = [deduplicator.rewrite(rank, True, data) for rank, data in enumerate(chunks)]
    assert (outputs, duplicates) == ([TRACEBACK, b"bye\n", other_traceback], [(1, 0)])
    assert deduplicator.rewrite(3, False, TRACEBACK) == TRACEBACK
