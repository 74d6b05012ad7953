import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankrun.causes.formatting import describe_diagnosis
from rankrun.diagnosis.gpu_memory import refine_cuda_oom
from rankrun.model.diagnoses import Diagnosis

OOM = Diagnosis("cuda-oom", None, "certain", (1,))


def format_oom_message(requested=2, free=1, allocated=77, unused=0.5, process_total=79, others="", capacity="capacity"):
    usage = (
        f"Including non-PyTorch memory, this process has {process_total:.2f} GiB memory in use. "
        if process_total
        else ""
    )
    return (
        f"CUDA out of memory. Tried to allocate {requested:.2f} GiB. GPU 1 has a total {capacity} of 80.00 GiB of "
        f"which {free:.2f} GiB is free. {others}{usage}Of the allocated memory {allocated:.2f} GiB is allocated by "
        f"PyTorch, and {unused:.2f} GiB is reserved by PyTorch but unallocated."
    )


def format_legacy_oom_message(allocated, suffix):
    return (
        f"CUDA out of memory. Tried to allocate 512.00 MiB (GPU 0; 16.00 GiB total capacity; {allocated} already "
        f"allocated; {suffix})"
    )


def format_process_usage(size):
    return f"Process 7{size} has {size}.00 GiB memory in use. "


@pytest.mark.parametrize(
    ("message", "case", "expected_fix"),
    [
        (format_oom_message(), "too-big", "1.00 GiB"),
        (format_oom_message(capacity="capacty").replace(" is ", "\nis "), "too-big", "1.00 GiB"),
        (format_oom_message(requested=0.1, free=0, unused=0.5), "too-big", "102 MiB"),
        (format_oom_message(process_total=None, others=format_process_usage(79)), "too-big", "1.00 GiB"),
        (format_oom_message(allocated=60, unused=17.5), "fragmentation", "expandable_segments:True"),
        (
            format_oom_message(allocated=27, process_total=29, others=format_process_usage(50)),
            "other-process",
            "50.00 GiB",
        ),
        (
            format_oom_message(
                allocated=27, process_total=None, others=format_process_usage(50) + format_process_usage(29)
            ),
            "other-process",
            "50.00 GiB",
        ),
        (format_oom_message(requested=300), "huge-allocation", "300.00 GiB"),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "huge-allocation", "1 EB"),
        (format_oom_message(allocated=50), None, "28.50 GiB outside torch"),
        (
            format_oom_message(free=40, allocated=38, process_total=40, others="39.00 GiB allowed; "),
            None,
            "capped at 39.00 GiB",
        ),
        (
            format_legacy_oom_message("14.50 GiB", "0 bytes free; 14.70 GiB reserved in total by PyTorch"),
            "too-big",
            "512 MiB",
        ),
        (
            format_legacy_oom_message("10.00 GiB", "9.00 MiB free; 14.70 GiB reserved in total by PyTorch"),
            "fragmentation",
            "max_split_size",
        ),
        (format_legacy_oom_message("10.00 GiB", "9.00 MiB free; 4.70 GiB cached"), "fragmentation", "4.70 GiB"),
        (
            format_legacy_oom_message("1.00 GiB", "0 bytes free; 1.00 GiB reserved in total by PyTorch"),
            "other-process",
            "13.00 GiB",
        ),
        (
            "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 15.00 GiB\n"
            "Requested               : 2.00 GiB\nDevice limit            : 16.00 GiB\n"
            "Free (according to CUDA): 0 bytes",
            "too-big",
            "2.00 GiB",
        ),
    ],
)
def test_memory_sizes_select_case_and_first_fix(message, case, expected_fix):
    diagnosis = refine_cuda_oom(OOM, message)
    assert (diagnosis.case, diagnosis.ranks) == (case, (1,))
    assert expected_fix in describe_diagnosis(diagnosis, "en").fixes[0]
    assert describe_diagnosis(diagnosis, "zh").fixes[0] != describe_diagnosis(diagnosis, "en").fixes[0]


@pytest.mark.parametrize("others", ["", format_process_usage(2**34)])
@pytest.mark.parametrize(("allocated", "case"), [(77, "too-big"), (10, "other-process")])
def test_process_usage_that_wsl_reports_is_ignored(others, allocated, case):
    message = format_oom_message(allocated=allocated, process_total=None if others else 2**34, others=others)
    assert refine_cuda_oom(OOM, message).case == case


def test_refined_certainty_never_exceeds_that_of_diagnosis_or_case():
    assert refine_cuda_oom(OOM, format_oom_message(allocated=60, unused=17.5)).certainty == "likely"
    assert refine_cuda_oom(Diagnosis("cuda-oom", None, "possible"), format_oom_message()).certainty == "possible"


def test_other_diagnoses_and_messages_without_sizes_are_unchanged():
    other = Diagnosis("host-oom", None, "certain")
    assert refine_cuda_oom(other, format_oom_message()) is other
    assert refine_cuda_oom(OOM, "CUDA out of memory. Tried to allocate 2.00 GiB. GPU ") is OOM


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 200), min_size=5, max_size=5), st.integers(0, 400))
def test_arbitrary_sizes_and_truncated_messages_can_be_formatted(sizes, length):
    assert describe_diagnosis(refine_cuda_oom(OOM, format_oom_message(*sizes)[:length]), "zh").id == "cuda-oom"
