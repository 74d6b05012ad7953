import json
import random

from launching import GLOO
from torch_features import require_gloo_recorder

from rankrun.diagnosis.stragglers import diagnose_stragglers
from rankrun.model.observations import WaitProfile, WorkerObservation

TRAINING_LOOP = """
    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.2 * float(sys.argv[1 + rank]))
                yield torch.ones(4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    print("up")
    for batch in torch.utils.data.DataLoader(Data()):
        model(batch).sum().backward()
    """


def simulate_observations(rng, *wait_fractions):
    """Simulate stack sampling of workers that wait for the given fraction of the time, overall or per window."""
    windows_by_rank = [[fraction] * 4 if isinstance(fraction, float) else fraction for fraction in wait_fractions]
    sampled_fractions = [
        tuple(sum(rng.random() < fraction for _ in range(150)) / 150 for fraction in windows)
        for windows in windows_by_rank
    ]
    return [
        WorkerObservation(rank=rank, state="working", wait_profile=WaitProfile(fractions, 600, ()))
        for rank, fractions in enumerate(sampled_fractions)
    ]


def test_sampling_noise_is_ignored_and_straggler_is_detected():
    rng = random.Random(0)
    for _ in range(60):
        communication_fraction, world_size = rng.uniform(0, 0.3), rng.choice([2, 3, 8, 32])
        assert diagnose_stragglers(simulate_observations(rng, *[3 * communication_fraction] * world_size)) is None
        diagnosis = diagnose_stragglers(
            simulate_observations(
                rng, communication_fraction / 1.3, *[(communication_fraction + 0.3) / 1.3] * (world_size - 1)
            )
        )
        assert diagnosis.ranks == (0,)


def test_single_checkpoint_save_is_not_a_straggler():
    assert diagnose_stragglers(simulate_observations(random.Random(0), 0.05, [0.05, 1.0, 0.6, 0.05])) is None


def test_data_loading_straggler_appears_in_report_and_ps_but_not_on_console(jobs):
    require_gloo_recorder()
    script = jobs.write_script(GLOO, TRAINING_LOOP)
    balanced, imbalanced = (
        jobs.start("--nproc-per-node=3", script, 1, 1, 1),
        jobs.start("--nproc-per-node=3", script, 1, 1.5, 1),
    )
    cause = imbalanced.wait_until(lambda: imbalanced.report.get("notices"))[0]["cause"]
    assert (cause["case"], cause["ranks"], cause["location"]["line"]) == ("slow-rank", [1], 9)
    assert "loading data" in cause["details"][0]
    assert (imbalanced.stderr, imbalanced.cause, balanced.report["notices"]) == ("", None, [])
    imbalanced.wait_until(lambda: "slow: " in jobs.run("ps", imbalanced.report["run"]["id"]).stdout)
    assert json.loads(jobs.run("ps", "--json", balanced.report["run"]["id"]).stdout)["jobs"][0]["slow"] is None
