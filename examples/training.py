"""The training loop, which is the same for every precision."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BALANCE_WEIGHT = 0.01
_EVALUATIONS = 10


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int  # windows a step
    learning_rate: float

    def factor(self, step: int) -> float:
        """Warm up over a tenth of the run, then fall to zero, so that the last loss carries little noise."""
        return min((step + 1) / (0.1 * self.steps), (self.steps - step) / (0.9 * self.steps), 1.0)


@dataclass(frozen=True)
class Run:
    held_out_loss: dict[int, float]  # nats a byte, by step
    tokens_per_second: float

    @property
    def final_loss(self) -> float:
        return self.held_out_loss[max(self.held_out_loss)]


def losses(model: nn.Module, windows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next-byte loss and the balance loss."""
    tokens = windows.long()
    with torch.autocast(tokens.device.type, torch.bfloat16):
        logits, balance = model(tokens[:, :-1])
    return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()), balance


def evaluate(model: nn.Module, windows: Tensor, batch: int) -> float:
    # Eager, because a second compilation would take longer than all the evaluations together.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return float(sum(losses(model, part)[0] * len(part) for part in windows.split(batch))) / len(windows)


def train(
    model: nn.Module, windows: Tensor, held_out: Tensor, schedule: Schedule, report: Callable[[int, float | None], None]
) -> Run:
    """Train on `windows` in their order, calling `report(step, held-out loss or None)` after each step.

    The speed leaves out the evaluations, and the first step, which compiles.
    """
    optimiser = torch.optim.AdamW(model.parameters(), schedule.learning_rate, (0.9, 0.95), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, schedule.factor)
    stops = {1, *(-(-schedule.steps * part // _EVALUATIONS) for part in range(1, _EVALUATIONS + 1))}
    offsets = torch.arange(schedule.batch, device=windows.device)
    curve: dict[int, float] = {}
    seconds = resumed = 0.0
    for step in range(1, schedule.steps + 1):
        loss, balance = losses(model, windows[(offsets + (step - 1) * schedule.batch) % len(windows)])
        (loss + _BALANCE_WEIGHT * balance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        scheduler.step()
        if step in stops:
            loss.item()  # Waits for all the work that the device has queued.
            seconds += time.perf_counter() - resumed if step > 1 else 0.0
            curve[step] = evaluate(model, held_out, schedule.batch)
            resumed = time.perf_counter()
        report(step, curve.get(step))
    return Run(curve, (schedule.steps - 1) * schedule.batch * (windows.shape[1] - 1) / seconds)
