"""Evaluates every expression of the page's templates. mypy does not check them, so only rendering finds errors."""

import jinja2
import pytest
from jinja2.compiler import CodeGenerator
from msgspec.structs import replace

from rankrun.model.diagnoses import Evidence, RankLocation
from rankrun.model.exceptions import Frame
from rankrun.model.report import (
    Attempt,
    Cause,
    MemoryRecord,
    MemorySample,
    Notice,
    Report,
    RunInfo,
    Setup,
    StartInfo,
    WorkerResult,
)
from rankrun.report.excerpts import Excerpt, ExcerptRow
from rankrun.report.page import render_page

WORLD_SIZE = 64
FRAMES = [Frame("/job/train.py", line, "step", "loss.backward()") for line in range(1, 8)]
CRASH = Cause(
    "script-error", None, "certain", "Rank 0 failed.", (0,), FRAMES[0], (Evidence("KeyError", 0),), ("Fix it.",)
)
HANG = replace(
    CRASH,
    summary="The job is waiting for rank 0.",
    explanation="It has not reached the collective.",
    rank_locations=(
        RankLocation(tuple(range(6, WORLD_SIZE)), FRAMES[6], tuple(FRAMES), waits_for=tuple(range(6))),
        *(RankLocation((rank,), FRAMES[rank]) for rank in range(6)),
    ),
)


@pytest.fixture
def unevaluated_expressions(monkeypatch):
    """Instrument Jinja. Return a function that lists the compiled expressions that were never evaluated."""
    compiled, evaluated = set(), set()

    def instrument(visit):
        def visit_and_record(generator, node, frame, **options):
            key = generator.name, node.lineno, repr(node)
            compiled.add(key)
            generator.write(f"(environment.record_evaluation({key!r}) or ")
            visit(generator, node, frame, **options)
            generator.write(")")

        return visit_and_record

    for name in ("visit_Getattr", "visit_Call", "visit_Filter"):
        monkeypatch.setattr(CodeGenerator, name, instrument(getattr(CodeGenerator, name)))
    monkeypatch.setattr(jinja2.Environment, "record_evaluation", evaluated.add, raising=False)
    return lambda: sorted(compiled - evaluated)


def build_attempt(index, exit_codes, cause, **fields):
    """Rank N exits N seconds after rank 0, and the diagnosis follows the exit of rank 1."""
    start_time = 100.0 * (index + 1)
    results = tuple(
        WorkerResult(rank, rank, exit_code, end_time=None if exit_code is None else start_time + 10 + rank)
        for rank, exit_code in enumerate(exit_codes)
    )
    attempt = Attempt(index, start_time, StartInfo("warm", ""), start_time + 90, "failed", cause, results)
    return replace(attempt, **{"diagnosis_time": start_time + 11.5, **fields})


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_every_template_expression_is_evaluated(unevaluated_expressions, lang):
    attempts = (
        build_attempt(0, [1, 1, -15, -40], CRASH, remedies=("NCCL_P2P_DISABLE=1",)),
        build_attempt(1, [0, 0, -15, None], replace(CRASH, ranks=(99,))),
        build_attempt(2, range(1, WORLD_SIZE + 1), CRASH),
        build_attempt(3, [rank % 2 for rank in range(WORLD_SIZE)], CRASH),
        build_attempt(4, [0], None, outcome="succeeded", diagnosis_time=None, start=StartInfo("fresh", "")),
        build_attempt(5, [None], None, outcome="running", end_time=None),
    )
    report = Report(
        outcome="running",
        cause=HANG,
        notices=(Notice(110, "A notice."), Notice(120, "A notice with a cause.", CRASH)),
        attempts=attempts,
        run=RunInfo("run", ("rankrun", "train.py"), "/job", "node0", "0.1.0"),
        setup=Setup({"torch": "2.8"}, {"NCCL_DEBUG": "WARN"}),
    )
    usage = dict.fromkeys(range(WORLD_SIZE), 1 << 20)
    memory = MemoryRecord(1 << 30, tuple(MemorySample(time, 1 << 28, usage) for time in (100, 700)))
    excerpts = [
        Excerpt("job.log", None, [ExcerptRow(1, "KeyError", True)]),
        Excerpt(None, 0, [ExcerptRow(None, "KeyError", True)]),
        Excerpt(None, 1, [ExcerptRow(None, "step 1", False)]),
    ]
    render_page(report, lang, excerpts, memory)
    render_page(replace(report, outcome="hung"), lang)
    render_page(Report(outcome="unknown"), lang, log_names=["job.log"])
    assert unevaluated_expressions() == []
