"""Compares the command-line parser with torch's."""

import pytest
from torch.distributed import launch, run
from torch_features import require_current_torchrun

from rankrun.cli import flags
from rankrun.cli.parser import LaunchParser

NON_LAUNCH_ACTIONS = ("help", "print_completion")
TORCHRUN_ACTIONS = [
    action
    for action in run.get_args_parser()._actions
    if action.option_strings and action.dest not in NON_LAUNCH_ACTIONS
]
SAMPLE_VALUES = {
    "nnodes": "2",
    "nproc_per_node": "3",
    "rdzv_conf": "timeout=5",
    "start_method": "fork",
    "event_log_handler": "console",
    "numa_binding": "socket",
    "signals_to_handle": "SIGUSR1",
}


def parse_argv(*argv):
    return LaunchParser().parse_command_line(argv)


def build_argv(action, spelling):
    return [spelling] if action.nargs == 0 else [spelling, SAMPLE_VALUES.get(action.dest, "1")]


@pytest.mark.parametrize("action", TORCHRUN_ACTIONS, ids=lambda action: action.dest)
def test_every_torchrun_spelling_is_accepted(action):
    values = [getattr(parse_argv(*build_argv(action, name), "train.py"), action.dest) for name in action.option_strings]
    assert values[0] != getattr(parse_argv("train.py"), action.dest)
    assert values == [values[0]] * len(values)


def test_every_torchrun_flag_exists_in_torchrun():
    require_current_torchrun()
    assert {flag.dest for flag in flags.TORCHRUN_FLAGS} <= {action.dest for action in TORCHRUN_ACTIONS}


def test_legacy_launcher_adds_the_same_flags():
    extra = vars(launch.parse_args(["train.py"])).keys() - vars(run.parse_args(["train.py"])).keys()
    assert extra == {flag.dest for flag in flags.LEGACY_FLAGS}


def test_defaults_match_torchrun():
    require_current_torchrun()
    torchrun_options, options = run.parse_args(["train.py"]), parse_argv("train.py")
    for flag in flags.TORCHRUN_FLAGS:
        name = flag.dest
        default = getattr(torchrun_options, name)
        if isinstance(default, list):
            default = ",".join(default)
        expected = default if flag.metavar is None or default is None else flag.parse(str(default))
        assert (getattr(options, name) or None) == (expected or None), flag.name


def test_torchrun_abbreviations_keep_their_meaning():
    torchrun_parser, parser, checked_count = run.get_args_parser(), LaunchParser(), 0
    for action in TORCHRUN_ACTIONS:
        full_name = next(name for name in action.option_strings if name.startswith("--"))
        expected = getattr(parser.parse_command_line([*build_argv(action, full_name), "x"]), action.dest)
        for abbreviation in {name[:length] for name in action.option_strings for length in range(3, len(name))}:
            if sum(name.startswith(abbreviation) for name in torchrun_parser._option_string_actions) == 1:
                assert (
                    getattr(parser.parse_command_line([*build_argv(action, abbreviation), "x"]), action.dest)
                    == expected
                ), abbreviation
                checked_count += 1
    assert checked_count > 100


@pytest.mark.parametrize("action", TORCHRUN_ACTIONS, ids=lambda action: action.dest)
def test_pet_variables_match_torchrun(action, monkeypatch):
    defaults = getattr(run.parse_args(["x"]), action.dest), getattr(parse_argv("x"), action.dest)
    monkeypatch.setenv(f"PET_{action.dest.upper()}", SAMPLE_VALUES.get(action.dest, "1"))
    torchrun_value, value = getattr(run.parse_args(["x"]), action.dest), getattr(parse_argv("x"), action.dest)
    assert (value != defaults[1]) == (torchrun_value != defaults[0])


def test_command_line_overrides_environment_variables(monkeypatch):
    for name, value in {"PET_NPROC_PER_NODE": "8", "PET_STANDALONE": "true", "RANKRUN_WARM_START": "off"}.items():
        monkeypatch.setenv(name, value)
    options = parse_argv("--nproc", "2", "x")
    assert (options.nproc_per_node, options.standalone, options.warm_start) == (2, True, "off")


@pytest.mark.parametrize("arguments", ["--n 1 --r --m --log x", "-h", "--nproc-per-node 9", "a -- b", "--report=x"])
def test_arguments_after_script_belong_to_script(arguments):
    options = parse_argv("-t3", "train.py", *arguments.split())
    assert (options.script, options.arguments, options.specified_flags) == ("train.py", arguments.split(), {"tee"})


@pytest.mark.parametrize("line", ["-- train.py a", "train.py -- a", "-m train.py a", "-r 0:1,10:3 train.py a"])
def test_script_position_matches_torchrun(line):
    torchrun_options, options = run.parse_args(line.split()), parse_argv(*line.split())
    assert (options.script, options.arguments) == (
        torchrun_options.training_script,
        torchrun_options.training_script_args,
    )


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("--nproc-per-nod3 2 x", "did you mean --nproc-per-node?"),
        ("--lr 0.1 x", "must follow the script name"),
        ("--rdzv x", "could be"),
        ("--use-env x", "rankrun.launch"),
        ("--nproc-per-node 0 x", "1 to"),
        ("--nnodes 3:2 x", "MIN <= MAX"),
        ("--tee 4 x", "0 to 3"),
        ("--master-port 70000 x", "65535"),
        ("--signals-to-handle SIGKILL x", "not a signal that can be handled"),
        ("--max-restarts -1 x", "non-negative integer"),
    ],
)
def test_invalid_command_line_prints_specific_error(line, expected_error, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_argv(*line.split())
    assert expected_error in capsys.readouterr().err
