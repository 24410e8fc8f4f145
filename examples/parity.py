"""Train a dense model and an MoE in BF16 and after `ot.convert`, on text seen once, and compare held-out losses."""

import argparse
import json
import multiprocessing
import statistics
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

import decoder
import octavo
import text
from cpu import Fp32Products
from model import Config
from octavo.drafts import replacing
from training import Schedule, train

BASELINE, DEFAULT, FINE_WGRAD = "bf16", "fp8_block", "fp8_block_128x1"
# These two have the optimiser's 8-bit state.
ADAM8 = BF16_ADAM8, DEFAULT_ADAM8 = "bf16_adam8", "fp8_block_adam8"
TOLERANCE = 0.0025
HELD_OUT_BATCHES = 32
_BYTES_A_TOKEN = 8  # at most, in usual text
# Tokens, not bytes, so that the head's gradients count. On bytes, a short run also learns to copy: the loss drops at a
# moment that chance decides, which swamps FP8's effect.
# On a GPU, `convert` would leave a narrower model's attention in BF16.
_LARGE = Config(hidden=1536, layers=2, heads=12, experts=1, expert_width=3072, top_k=1, context=128, vocabulary=8192)
_SMALL = Config(hidden=128, layers=2, heads=4, experts=1, expert_width=256, top_k=1, context=64, vocabulary=1024)
# The models, the windows of a step and the learning rate.
SETTINGS = {
    "cuda": ({"dense": _LARGE, "moe": replace(_LARGE, experts=8, expert_width=1024, top_k=2)}, 32, 4e-4),
    "cpu": ({"dense": _SMALL, "moe": replace(_SMALL, experts=4, expert_width=128, top_k=2)}, 16, 4e-3),
}
# Each variant's recipe, and how many seeds it gets. BF16 is transformers' own model, not converted.
VARIANTS: dict[str, tuple[str | octavo.Recipe | None, int]] = {
    BASELINE: (None, 3),
    DEFAULT: (DEFAULT, 3),
    FINE_WGRAD: (octavo.Recipe(wgrad=(octavo.Format.named(DEFAULT),) * 2), 3),
    BF16_ADAM8: (None, 3),
    DEFAULT_ADAM8: (DEFAULT, 3),
    "fp8_block_attention8": (octavo.Recipe(attention=True), 3),
    **{name: (name, 1) for name in ("fp8_tensor", "fp8_delayed", "fp8_row", "mxfp8", "mxfp4", "nvfp4")},
}

Curve = list[tuple[int, float]]
"""The held-out loss, by step."""


class Trial(NamedTuple):
    model: str
    variant: str
    seed: int

    def __str__(self) -> str:
        return "-".join(map(str, self))


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="takes a JSON file for each run, and the plots; runs that it has are not repeated")
    add("--models", nargs="+", choices=["dense", "moe"], default=["dense", "moe"], help="(default: both)")
    names = "among %(choices)s (default: %(default)s)"
    add("--variants", nargs="+", choices=list(VARIANTS), default=[BASELINE, DEFAULT], metavar="NAME", help=names)
    add("--text", type=Path, metavar="FILE", help="UTF-8 text, up to 1 GiB (default: Python's standard library)")
    add("--steps", type=int, default=500, help="of each run (default: %(default)s)")
    add("--jobs", type=int, default=1, help="runs side by side, on one device (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.steps < 2:
        parser.error(f"--steps must be at least 2, got {args.steps}")
    if args.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {args.jobs}")
    return args


def stored(path: Path, setting: dict[str, Any]) -> Curve:
    try:
        run = json.loads(path.read_text(encoding="utf-8-sig"))
        found, curve = run["setting"], [(int(step), float(loss)) for step, loss in run["held_out_loss"].items()]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        sys.exit(f"error: {path} is not a run's record ({error!r}); delete it to train that run again")
    if found != setting:
        sys.exit(f"error: {path} was trained with {found}, not {setting}; choose another folder")
    return curve


def store(path: Path, setting: dict[str, Any], curve: Curve) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps({"setting": setting, "held_out_loss": dict(curve)}, indent=1), encoding="utf-8")


def summary(finals: dict[str, list[float]]) -> list[str]:
    """Return a Markdown table of each variant's last losses, and the verdicts that they allow."""
    means = {name: statistics.fmean(losses) for name, losses in finals.items()}
    lines = ["| Variant | Held-out loss, by seed | Mean | Over BF16 at the same seeds |", "|---|---|---|---|"]
    for name, losses in finals.items():
        # Seeds differ by more than recipes do, so one seed must not be set against the mean of three.
        ours, baseline = sum(losses), finals.get(BASELINE, [])[: len(losses)]
        change = f"{ours / sum(baseline) - 1:+.2%}" if len(baseline) == len(losses) and name != BASELINE else ""
        lines.append(f"| `{name}` | {', '.join(f'{loss:.4f}' for loss in losses)} | {means[name]:.4f} | {change} |")
    for name, other in ((DEFAULT, BASELINE), (DEFAULT, FINE_WGRAD), *((name, BASELINE) for name in ADAM8)):
        if name in finals and other in finals:
            gap, spread = means[name] / means[other] - 1, (max(finals[other]) - min(finals[other])) / means[other]
            allowed = max(TOLERANCE, spread)
            verdict = "within" if abs(gap) <= allowed else "OUTSIDE"
            lines += ["", f"{name} against {other}: {gap:+.2%}, {verdict} {allowed:.2%}; seeds span {spread:.2%}"]
    return lines


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    """Draw each variant's mean loss, and beside it the gap to BF16 at the same seed, which the first would hide."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    whole, gaps = figure.subplots(1, 2, sharex=True)
    for index, (name, runs) in enumerate(curves.items()):
        steps, losses = torch.tensor(runs)[:, 1:].unbind(2)  # The first step would squash the rest.
        whole.plot(steps[0], losses.mean(0), color=f"C{index}", label=name)
        for run, baseline in zip(losses, curves.get(BASELINE, []), strict=False):
            gaps.plot(steps[0], 100 * (run / torch.tensor(baseline)[1:, 1] - 1), color=f"C{index}")
    whole.set(xlabel="step", ylabel="held-out loss (nats a token)", title="Mean over seeds")
    gaps.set(xlabel="step", ylabel="over BF16 (%)", title="Each run against BF16 at its seed")
    whole.legend()
    for axes in (whole, gaps):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=150)


def curve_of(trial: Trial, config: Config, schedule: Schedule, parts: list[np.ndarray], device: str) -> Curve:
    """`parts` are the training and the held-out windows."""
    with torch.device(device):
        model = decoder.build(config, VARIANTS[trial.variant][0], trial.seed, balanced=True)
    windows, held_out = (torch.tensor(part, device=device) for part in parts)
    with Fp32Products() if device == "cpu" else nullcontext():
        run = train(model, windows, held_out, schedule, lambda *_: None, 8 if trial.variant in ADAM8 else 32)
    return list(run.held_out_loss.items())


def finished(work: dict[Trial, tuple[Any, ...]], jobs: int) -> Iterator[tuple[Trial, Curve]]:
    """Yield each trial as it ends. One alone leaves a GPU waiting for the host, so several can share it."""
    if jobs == 1:
        yield from ((trial, curve_of(trial, *arguments)) for trial, arguments in work.items())
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        futures = {pool.submit(curve_of, trial, *arguments): trial for trial, arguments in work.items()}
        try:
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        finally:
            pool.shutdown(cancel_futures=True)


def main(argv: list[str] | None = None) -> None:
    args, device = parse(argv), "cuda" if torch.cuda.is_available() else "cpu"
    configs, batch, learning_rate = SETTINGS[device]
    context, vocabulary = configs["dense"].context, configs["dense"].vocabulary
    try:
        corpus = text.read(args.text) if args.text else text.standard_library()
        tokens = text.tokenize(corpus[: _BYTES_A_TOKEN * (args.steps + HELD_OUT_BATCHES) * batch * context], vocabulary)
        parts = [part.numpy() for part in text.split(tokens, context, HELD_OUT_BATCHES * batch)]
        if (windows := len(parts[0])) < args.steps:
            raise text.TextError(f"the text has {windows:,} windows to train on, too few for {args.steps:,} steps")
        args.folder.mkdir(parents=True, exist_ok=True)
    except (text.TextError, OSError) as error:
        sys.exit(f"error: {error}")
    schedule = Schedule(args.steps, min(batch, windows // args.steps), learning_rate)
    name_of_device = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    common = {**asdict(schedule), "text": zlib.crc32(tokens.numpy()), "device": name_of_device}
    settings = {model: asdict(configs[model]) | common for model in args.models}
    print(*settings.values(), f"Each run reads {args.steps * schedule.batch * context:,} tokens", sep="\n", flush=True)

    # Seeds come first, so that a command which is cut short leaves pairs to compare.
    variants = [(name, seed) for seed in range(3) for name, (_, seeds) in VARIANTS.items() if seed < seeds]
    trials = [Trial(model, *variant) for variant in variants for model in settings]
    paths = {trial: args.folder / f"{trial}.json" for trial in trials}
    done = {trial: stored(path, settings[trial.model]) for trial, path in paths.items() if path.exists()}
    missing = [trial for trial in trials if trial not in done and trial.variant in args.variants]
    work = {trial: (configs[trial.model], schedule, parts, device) for trial in missing}
    for trial, curve in finished(work, args.jobs):
        store(paths[trial], settings[trial.model], curve)
        done[trial] = curve
        print(f"{trial}: held-out loss {curve[-1][1]:.4f}", flush=True)

    for model in settings:
        curves: dict[str, list[Curve]] = {}
        for trial in trials:
            if trial.model == model and trial in done:
                curves.setdefault(trial.variant, []).append(done[trial])
        finals = {name: [curve[-1][1] for curve in runs] for name, runs in curves.items()}
        print("", f"### {model}", "", *summary(finals), sep="\n", flush=True)
        plot(curves, args.folder / f"parity-{model}.png")


if __name__ == "__main__":
    main()
