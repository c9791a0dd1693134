"""`torchstoch check-gpu`, its record, and what "auto" makes of that."""

import json
import sys
from pathlib import Path

import pytest
import simulated_check
import torch
from simulated_device import SimulatedDevice
from simulated_graphs import Graph

from torchstoch import _gpu_check, cli
from torchstoch.__main__ import main
from torchstoch._gpu_check import timing, trials
from torchstoch._gpu_check.__main__ import judge
from torchstoch._kernels.belief_nets import verdicts
from torchstoch._kernels.belief_nets.cuda import LARGE_TILES, SMALL_TILES, Tuning
from torchstoch._kernels.belief_nets.graphs import learners
from torchstoch._kernels.belief_nets.graphs.machines import GraphMachine
from torchstoch._kernels.belief_nets.replay import Tape
from torchstoch._kernels.belief_nets.verdicts import FAILED, PASSED, SKIPPED, Verdict
from torchstoch._processes import ProcessGroup
from torchstoch.nn import RBM, SigmoidBeliefNet
from torchstoch.training import _stages
from torchstoch.training._distributed import common_backend
from torchstoch.training._fused import FusedSteps


@pytest.fixture(autouse=True)
def _shrunken(monkeypatch):
    simulated_check.shrink(monkeypatch.setattr)


def command(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["torchstoch", "check-gpu", *flags])
    main()


def chosen(model=None):
    return type((model or RBM(3, 2, device="cuda"))._backend("auto")).__name__


def passed(microseconds, tuning=Tuning()):  # noqa: B008
    return Verdict(PASSED, "", {"job": microseconds}, tuning)


def stale_numbers(patch):
    replay = Graph.replay

    def replay_the_same(graph):
        for _, (_, options), _ in graph.kernels:
            if options.get("generator") is not None:
                options["generator"].manual_seed(0)
        replay(graph)

    patch.setattr(Graph, "replay", replay_the_same)


def stale_step_size(patch):
    first = []
    numbers = FusedSteps._numbers
    patch.setattr(FusedSteps, "_numbers", lambda *given: first.append(numbers(*given)) or first[0])


def biased_chains(patch):
    def gibbs(machine, visible, sweeps):
        return (sound(machine, visible, sweeps) + (torch.rand_like(visible) < 0.2 * (sweeps > 1))).clamp(max=1)

    sound = GraphMachine.gibbs
    patch.setattr(GraphMachine, "gibbs", gibbs)


def stuck_tape(patch):
    patch.setattr(Tape, "take", lambda tape, count: tape.table[:count].clone())


def forgotten_centering(patch):
    read = learners.DeviceStep.of

    def uncentered(step, like):
        numbers = read(step, like)
        return numbers._replace(offset_weight=0 * numbers.offset_weight)

    patch.setattr(learners.DeviceStep, "of", uncentered)


def forgotten_damping(patch):
    descend = learners._Descent._descend

    def undamped(learner, gradient, state, step):
        descend(learner, gradient, state._replace(outputs=state.outputs._replace(cuts=0 * state.outputs.cuts)), step)

    patch.setattr(learners._Descent, "_descend", undamped)


def short_blocks(patch):
    sweep = GraphMachine._sweep
    patch.setattr(GraphMachine, "_sweep", lambda machine, chains, sweeps: sweep(machine, chains, min(sweeps, 2)))


def blind_negatives(patch):
    advance = learners.GraphMachineLearner.advance
    patch.setattr(
        learners.GraphMachineLearner, "advance", lambda self, hidden, sweeps: advance(self, 1 - hidden, sweeps)
    )


def unweighted_latents(patch):
    propose = _stages.propose_latents
    patch.setattr(_stages, "propose_latents", lambda *given: (propose(*given)[0], 0))


@pytest.mark.parametrize(
    ("fault", "trial"),
    [
        (stale_numbers, "replays draw fresh numbers"),
        (stale_step_size, "replays see the step size"),
        (biased_chains, "chains against enumeration"),
        (stuck_tape, "annealing against enumeration"),
        (unweighted_latents, "picked latents against enumeration"),
        (short_blocks, "blocks against single sweeps"),
        (blind_negatives, "training draws against the plain path"),
        (forgotten_centering, "steps against the plain path"),
        (forgotten_damping, "steps against the plain path"),
    ],
)
def test_a_path_that_is_wrong_on_purpose_is_rejected(gpu, monkeypatch, fault, trial):
    fault(monkeypatch)
    verdict = judge("graphs", gpu.device)
    assert verdict.outcome == FAILED
    assert verdict.reason.startswith(f"{trial}: WrongResult")


@pytest.mark.slow
@pytest.mark.parametrize("trial", trials.TRIALS, ids=lambda trial: trial.__name__)
def test_triton_passes_in_the_interpreter(gpu, trial):
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("there is a real GPU")
    with gpu.with_triton(), verdicts.trying(Tuning(most_looped_weights=10**6)):
        trials.run(trial, "triton", gpu.device)
    assert gpu.launches


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "outcome"), [("", PASSED), ("crash", FAILED)])
def test_the_command_records_what_its_children_find(monkeypatch, capsys, fault, outcome):
    monkeypatch.setattr(_gpu_check, "_CHILD", [sys.executable, Path(simulated_check.__file__)])
    monkeypatch.setenv("FAULT", fault)
    with SimulatedDevice(capability=(7, 5)) as gpu:
        if fault:
            with pytest.raises(SystemExit, match="1"):
                command(monkeypatch)
            assert chosen() == "PlainBackend"
        else:
            command(monkeypatch)
        saved = json.loads(verdicts.record_path(gpu.device).read_text())["verdicts"]
    assert {name: each[0] for name, each in saved.items()} == {"torch": PASSED, "graphs": outcome, "triton": SKIPPED}
    report = capsys.readouterr().out
    assert "Simulated (sm_75)" in report
    assert ("it crashed with status" in report) == bool(fault)


def test_a_child_that_hangs_is_rejected(gpu, monkeypatch):
    monkeypatch.setattr(_gpu_check, "_CHILD", [sys.executable, "-c", "import time; time.sleep(60)"])
    monkeypatch.setattr(_gpu_check, "_MOST_SECONDS", 0.1)
    assert _gpu_check.check(gpu.device)["graphs"] == Verdict(FAILED, "it did not end within 0.1 seconds")


def test_a_busy_card_gets_no_verdict(gpu, monkeypatch, capsys):
    monkeypatch.setattr(_gpu_check, "_CHILD", [sys.executable, "-c", f"exit({_gpu_check.OUT_OF_MEMORY})"])
    cli.prepare_gpu(gpu.device)
    assert "too little free memory" in capsys.readouterr().err
    assert not verdicts.recorded(gpu.device)


@pytest.mark.parametrize("message", ["CUDA error: out of memory", "CUDA-capable device(s) is/are busy or unavailable"])
def test_a_card_that_cannot_be_opened_counts_as_busy(gpu, monkeypatch, message):
    def refuse(_):
        raise RuntimeError(message)

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "set_device", refuse)
        with pytest.raises(SystemExit, match=str(_gpu_check.OUT_OF_MEMORY)):
            judge("graphs", gpu.device)


def test_recipes_check_once_even_if_the_verdict_cannot_be_kept(gpu, monkeypatch, tmp_path, capsys):
    (tmp_path / "cache").touch()
    found = [{"torch": passed(9), "graphs": passed(1)}]
    monkeypatch.setattr(_gpu_check, "check", lambda _: found.pop())
    for _ in range(2):
        cli.prepare_gpu(torch.device("cuda"))
    assert "could not be kept" in capsys.readouterr().err
    assert chosen() == "GraphBackend"


def test_with_no_gpu_the_command_says_so_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    command(monkeypatch)
    assert capsys.readouterr().out == "There is no CUDA GPU in use, so there is nothing to check.\n"


def test_with_no_record_auto_is_plain_and_says_once_how_to_get_more(gpu):
    with pytest.warns(UserWarning, match="torchstoch check-gpu") as said:
        assert [chosen(), chosen()] == ["PlainBackend"] * 2
    assert len(said) == 1


def test_auto_takes_the_fastest_path_that_has_passed_and_suits_the_model(gpu):
    pytest.importorskip("triton")
    tuning = Tuning(SMALL_TILES[1], LARGE_TILES[2], 40_000)
    verdicts.record(gpu.device, {"torch": passed(9), "graphs": passed(3), "triton": passed(1, tuning)})
    verdicts._known.clear()  # As in a new process.
    assert RBM(3, 2, device="cuda")._backend("auto").launch.tuning == tuning
    assert chosen(RBM(3, 2, visible="categorical", categories=3, device="cuda")) == "TritonBackend"
    assert chosen(RBM(3, 2, visible="gaussian", device="cuda")) == "GraphBackend"
    assert chosen(RBM(3, 2, device="cuda").double()) == "GraphBackend"
    assert chosen(SigmoidBeliefNet([3, 2], device="cuda")) == "PlainBackend"
    verdicts.record(gpu.device, {"torch": passed(9), "graphs": passed(3), "triton": Verdict(FAILED, "wrong")})
    assert chosen() == "GraphBackend"
    with pytest.warns(UserWarning, match=r"failed `torchstoch check-gpu` on this card \(wrong\)"):
        RBM(3, 2, device="cuda")._backend("triton")


@pytest.mark.parametrize("edited", ["_units/binary.py", "_modes/jumps.py", "optim/_base.py"])
def test_an_edit_of_any_code_that_a_graph_captures_ends_a_verdict(tmp_path, monkeypatch, edited):
    assert (verdicts._PACKAGE / edited).parent.is_dir()
    monkeypatch.setattr(verdicts, "_PACKAGE", tmp_path)
    (tmp_path / edited).parent.mkdir()
    (tmp_path / edited).write_text("step = 1")
    before = verdicts._source_checksum()
    (tmp_path / edited).write_text("step = 2")
    assert verdicts._source_checksum() != before


@pytest.mark.parametrize("changed", ["_driver_version", "_source_checksum", "_version"])
def test_a_verdict_holds_only_for_its_versions(proven_gpu, monkeypatch, changed):
    assert verdicts.recorded(proven_gpu.device)
    monkeypatch.setattr(verdicts, changed, lambda *_: "another")
    verdicts.setting.cache_clear()
    assert not verdicts.recorded(proven_gpu.device)


@pytest.mark.parametrize(
    "contents",
    ["", "{", "[]", '{"verdicts": {"graphs": 1}}', '{"verdicts": {"triton": ["passed", "", {}, [[1], [1], 0]]}}'],
)
def test_a_damaged_record_is_no_record(proven_gpu, contents):
    verdicts.record_path(proven_gpu.device).write_text(contents)
    verdicts._known.clear()
    assert not verdicts.recorded(proven_gpu.device)


def test_tuning_takes_the_fastest_tiles_and_loops_only_while_that_pays(gpu, monkeypatch):
    def microseconds(size, _):
        small, large, most_looped = verdicts.tuning_for(gpu.device)
        looping = 0 if size.visible * size.hidden > most_looped else size.visible - 5
        return (small != SMALL_TILES[1]) + (large != LARGE_TILES[2]) + looping

    for name in ("training_block", "_annealing_block"):
        monkeypatch.setattr(timing, name, lambda name, device, size: size)
    monkeypatch.setattr(timing, "_microseconds", microseconds)
    monkeypatch.setattr(timing, "_LOOPED", [timing.Size(visible, 10, 1) for visible in (3, 4, 6)])
    assert timing.tune(gpu.device) == Tuning(SMALL_TILES[1], LARGE_TILES[2], 40)


def test_triton_is_refused_on_a_t4():
    pytest.importorskip("triton")
    with SimulatedDevice(capability=(7, 5)), pytest.raises(ValueError, match=r"sm_80 or later.*backend='graphs'"):
        RBM(3, 2, device="cuda").gibbs(torch.eye(3), 1, backend="triton")


def test_a_card_without_kernels_gives_the_cpu_with_a_message(capsys):
    with SimulatedDevice(has_kernels=False):
        assert cli.parser("any", "").parse_args([]).device.type == "cpu"
        assert "using the CPU, as PyTorch" in capsys.readouterr().err
        with pytest.raises(SystemExit):
            cli.parser("any", "").parse_args(["--device", "cuda"])
        assert "no kernel image" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (["graphs", "triton", "torch"], "TritonBackend"),
        (["graphs", "torch"], "GraphBackend"),
        (["torch"], "PlainBackend"),
    ],
)
def test_a_process_group_takes_the_fastest_path_that_is_proven_on_every_card(gpu, monkeypatch, others, expected):
    pytest.importorskip("triton")
    verdicts.record(gpu.device, {"torch": passed(9), "graphs": passed(5), "triton": passed(1)})
    monkeypatch.setattr(ProcessGroup, "gather", lambda _, own: [own, others if isinstance(own, list) else own])
    assert type(common_backend(ProcessGroup(size=2), RBM(3, 2, device="cuda"), "auto")).__name__ == expected
