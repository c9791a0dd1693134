"""FSDP2 and DeepSpeed on two real processes, in a plain loop and under both trainers, against training without them."""

import pytest
import torch
from optimizers import assert_identical, loss_of, new_model, train
from processes import on_two_processes
from sharded_workers import AVERAGERS, FSDP2, HALF_STAGES, LONG, STEPS, TRAINERS, ZERO, build, losses, run_jobs
from torch.distributed.checkpoint.state_dict import set_state_dict

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:an average of length")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def results(folder):
    for library in ("deepspeed", "lightning", "transformers"):
        pytest.importorskip(library)
    found = on_two_processes(run_jobs, folder)
    return lambda *key: [each[key] for each in found]


def check_against_one_process(found, name, is_exact, folder):
    model = new_model()
    optimizer = build(name, model, folder)
    train(model, optimizer, range(STEPS))
    expected = losses(model, optimizer)
    for result in found:
        assert_identical([result["resumed"], result["losses"][2:]], [found[0]["losses"], result["losses"][:2].flip(0)])
        assert result["losses"][0] != result["losses"][1] or (name == "AutoSGD" and not is_exact)
        torch.testing.assert_close(result["losses"].float(), expected, rtol=1e-4 if is_exact else 0.1, atol=0)


@pytest.mark.parametrize(("name", "dtype"), FSDP2, ids=str)
def test_fsdp2_scores_the_average_and_resumes_from_a_full_state_dict_that_holds_it(name, dtype, results, tmp_path):
    found = results("under_fsdp2", name, dtype)
    check_against_one_process(found, name, dtype == torch.float32 and name != "bfloat16", tmp_path)
    assert found[0]["collectives"] == (name == "AutoSGD")


def test_each_process_writes_its_shard_of_a_snapshot_and_one_process_reads_them_all(results, folder):
    result = results("under_fsdp2", "PostHoc", torch.float32)[0]
    snapshots = folder / f"job{FSDP2.index(('PostHoc', torch.float32))}"
    files = sorted(snapshots.glob("averages-000000004-*"))
    assert [torch.load(file)["averages"][0][0].shape for file in files] == [(3, 4), (3, 4)]
    model = new_model(seed=1)
    optimizer = build("PostHoc", model, snapshots)
    set_state_dict(model, optimizer, model_state_dict=result["state"][0], optim_state_dict=result["state"][1])
    assert optimizer.length == LONG
    torch.testing.assert_close(loss_of(optimizer.averaged_module(model), 0), result["losses"][1])


@pytest.mark.parametrize("uses_own_parameters", [False, True])
def test_fsdp1_is_refused_with_the_way_to_fsdp2(uses_own_parameters, results):
    for messages in results("under_fsdp1", uses_own_parameters):
        assert ["use FSDP2" in message for message in messages] == [True] * len(AVERAGERS)


@pytest.mark.parametrize(("name", "stage", "is_half"), ZERO)
def test_deepspeed_scores_the_average_of_two_groups_and_resumes_exactly(name, stage, is_half, results, tmp_path):
    found = results("under_deepspeed", name, stage, is_half)
    check_against_one_process(found, name, True, tmp_path)
    if stage == 3:
        assert "no process holds the model" in found[0]["copy"]
    else:
        assert found[0]["copy"] == found[0]["losses"][1]


@pytest.mark.parametrize("stage", HALF_STAGES)
def test_deepspeed_in_bfloat16_shows_the_mean_of_its_iterates_and_resumes_exactly(stage, results):
    shares = torch.arange(1.0, STEPS + 1) / sum(range(STEPS + 1))
    for result in results("under_deepspeed", "Polyak", stage, True):
        means = [torch.stack(each, -1).float() @ shares for each in zip(*result["iterates"], strict=True)]
        torch.testing.assert_close(result["average"], means, rtol=2**-7, atol=2**-9, check_dtype=False)
        assert_identical([result["resumed"], result["copy"]], [result["losses"], result["losses"][1]])


def test_what_zero_cannot_step_rightly_is_refused_at_its_first_step(results):
    for stage in (2, 3):
        assert "wrap a single optimizer" in results("refused_by_deepspeed", "several", stage)[0]
    assert "sub_group_size" in results("refused_by_deepspeed", "AutoSGD", 3)[0]


@pytest.mark.parametrize(("kind", "name"), TRAINERS)
@pytest.mark.parametrize("trainer", ["by_lightning", "by_transformers"])
def test_a_trainer_ends_as_with_whole_parameters_and_resumes_exactly(trainer, kind, name, results):
    for (whole, resumed), (expected, _) in zip(
        results(trainer, kind, name), results(trainer, "ddp", name), strict=True
    ):
        assert_identical(resumed, whole)
        torch.testing.assert_close(whole, expected, rtol=1e-3, atol=1e-4)


def test_a_wrapper_around_zero_redundancy_optimizer_resumes_under_lightning(results):
    plain = results("by_lightning", "ddp", "Polyak")[0][0]
    for whole, resumed in results("by_lightning", "ddp", "ZeroRedundancy"):
        assert_identical([resumed, whole], [plain, plain])
