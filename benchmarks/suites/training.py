"""Training with AdamW: the time of a step, its peak memory, and how closely the loss follows eager's."""

import torch

from benchmarks.harness import check_outputs, race, speedup
from benchmarks.probes.process import run_probe
from benchmarks.report import MIB, TIMES, durations, show
from benchmarks.trainers import STEPS_TO_COMPILE, TASKS, Trainer

CONTENDERS = ("eager", "inductor", "fusewright")
SECONDS_PER_TASK = 20
SPEEDUPS = {"llama": 1.25, "minilm": 1.25, "cnn": 1.3}
CURVE_STEPS = 200
PERCENT = "{:.3%}"


def _warm_up(trainer):
    """Returns the first loss and its gradients, as one tensor because some are only rounding noise."""
    first = trainer.step(), torch.cat([each.grad.flatten() for each in trainer.model.parameters()])
    for _ in range(STEPS_TO_COMPILE - 1):
        trainer.step()
    return first


def step_times(model_class, entrants, settings):
    """Seconds per step for each entrant, once its loss and gradients have been checked."""
    reference = Trainer("eager", model_class)
    trainers = {name: Trainer(name, model_class) for name in entrants}
    expected = _warm_up(reference)
    for name, trainer in trainers.items():
        check_outputs(name, _warm_up(trainer), expected)
    # The next loss checks the optimizer too.
    return race({name: each.step for name, each in trainers.items()}, reference.step(), settings, SECONDS_PER_TASK)


def _step_time(task, entrants, settings, report):
    times = step_times(TASKS[task], entrants, settings)
    gain = speedup(times, "fusewright", ["eager", "inductor"])
    report.row("Training step", task, {**durations(times, entrants), "speed-up": show(gain, TIMES)})
    report.target(
        f"Training step against the faster of eager and Inductor, {task}", gain, TIMES, at_least=SPEEDUPS[task]
    )
    return gain


def _peak_memory(task, entrants, _, report):
    peaks = {name: run_probe("training_memory", name, task, torch.get_num_threads()) for name in entrants}
    report.row("Peak memory of a training step", task, {name: f"{peak / MIB:.0f} MiB" for name, peak in peaks.items()})
    if {"fusewright", "inductor"} <= peaks.keys():
        share = peaks["fusewright"] / peaks["inductor"]
        report.target(f"Training: peak memory against Inductor's, {task}", share, TIMES, at_most=1)


def _nudged(trainer):
    """Moves every weight by one unit in the last place. Its curve shows how far rounding alone takes this task."""
    for weight in trainer.model.parameters():
        weight.data = torch.nextafter(weight.data, weight.data + torch.randn_like(weight))
    return trainer


def _loss_curve(task, entrants, _, report):
    if "fusewright" not in entrants:
        return
    model_class = TASKS[task]
    trainers = Trainer("eager", model_class), Trainer("fusewright", model_class), _nudged(Trainer("eager", model_class))
    eagers, ours, nudged = (torch.stack([trainer.step() for _ in range(CURVE_STEPS)]) for trainer in trainers)
    gap, own_gap = (((curve - eagers).abs().max() / eagers[0]).item() for curve in (ours, nudged))
    losses = {"first loss": eagers[0], "eager's last": eagers[-1], "fusewright's last": ours[-1]}
    cells = {name: f"{loss:.4f}" for name, loss in losses.items()}
    gaps = {"largest gap": PERCENT.format(gap), "that of nudged eager": PERCENT.format(own_gap)}
    report.row(f"Loss over {CURVE_STEPS} steps", task, {**cells, **gaps})
    report.target(f"Largest gap to eager's loss, as a share of the first, {task}", gap, PERCENT, at_most=0.01)


MEASURES = {"step": _step_time, "memory": _peak_memory, "curve": _loss_curve}


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    for case in settings.cases([f"{task}-{measure}" for measure in MEASURES for task in TASKS]) if entrants else ():
        task, measure = case.split("-")
        torch.compiler.reset()
        if (gain := MEASURES[measure](task, entrants, settings, report)) is not None:
            speedups[task] = gain
    report.compare("A training step", "Eager, Inductor", speedups)
