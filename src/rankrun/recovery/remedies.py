"""Selects the remedy for a failure, for `--auto-fix` and `--shrink-on-oom`. agent/launch_config.py applies it."""

import os
import re
import resource
from collections.abc import Sequence

from rankrun.diagnosis.crash.fixes import EXACT_KERNEL_LINE_KEY
from rankrun.model.attempts import Remedy
from rankrun.model.diagnoses import Diagnosis
from rankrun.model.spec import JobSpec

_INFINIBAND_CASES = ("infiniband-setup", "locked-memory")


def select_remedy(spec: JobSpec, applied_remedies: Sequence[Remedy], diagnosis: Diagnosis) -> Remedy | None:
    """Return the next remedy to try, if any. A setting is preferred to a smaller batch, which changes results."""
    if spec.auto_fix and (remedy := _find_setting_remedy(diagnosis)) and remedy not in applied_remedies:
        return remedy
    if diagnosis.id == "cuda-oom" and (values := find_flag_values(spec.arguments, spec.shrink_on_oom)):
        return "halve-flag" if [*values.values()][-1] >> applied_remedies.count("halve-flag") > 1 else None
    return None


def find_flag_values(arguments: Sequence[str], flag: str | None) -> dict[int, int]:
    """Return the integer values of `flag`, by the index of the argument that ends with each."""
    name = "[-_]".join(map(re.escape, re.split("[-_]", (flag or "").lstrip("-+").rstrip("="))))
    pattern = re.compile(rf"(?:-{{1,2}}{name}\0|.*\0(?:-{{0,2}}|\+{{1,2}}){name}=)([0-9]{{1,12}})", re.DOTALL)
    pairs = enumerate(zip(("", *arguments), arguments, strict=False))
    return {index: int(match[1]) for index, pair in pairs if flag and (match := pattern.fullmatch("\0".join(pair)))}


def get_allocator_variable() -> str:
    """Return the variable that configures the CUDA allocator. Newer torch reads two, and the older name wins."""
    has_only_new_name = "PYTORCH_ALLOC_CONF" in os.environ and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ
    return "PYTORCH_ALLOC_CONF" if has_only_new_name else "PYTORCH_CUDA_ALLOC_CONF"


def _find_setting_remedy(diagnosis: Diagnosis) -> Remedy | None:
    """Return the setting that fixes `diagnosis`, unless the user's environment has it already."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    allocator_config = os.environ.get(get_allocator_variable(), "")
    match diagnosis.id, diagnosis.case:
        case "nccl-p2p", "geforce":
            is_applied = os.environ.get("NCCL_P2P_DISABLE") == os.environ.get("NCCL_IB_DISABLE") == "1"
            return None if is_applied else "disable-p2p-and-ib"
        case "nccl-p2p", "nvls":
            return None if os.environ.get("NCCL_NVLS_ENABLE") == "0" else "disable-nvls"
        case "nccl-p2p", "mnnvl":
            return None if os.environ.get("NCCL_MNNVL_ENABLE") == "0" else "disable-mnnvl"
        case "nccl-p2p", _ if os.environ.get("NCCL_P2P_DISABLE") != "1":
            return "disable-p2p"
        case "network-interface", case if case not in _INFINIBAND_CASES:
            return "select-interface"
        case "cuda-oom", "fragmentation" if not re.search("expandable_segments|cudaMallocAsync", allocator_config):
            return "expandable-segments"
        case "fd-limit", _ if soft_limit != hard_limit:
            return "raise-file-limit"
        case "cuda-kernel-fault", _ if os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
            is_line_exact = any(detail.key == EXACT_KERNEL_LINE_KEY for detail in diagnosis.details)
            return None if is_line_exact else "enable-launch-blocking"
    return None
