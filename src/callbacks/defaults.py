from collections.abc import Mapping, Sequence

from lightning import Callback

from src.callbacks.grad_norm import GradNormLogger
from src.callbacks.learning import LearningGuard
from src.callbacks.nan import NaNGuard
from src.callbacks.step_order import StepOrderGuard
from src.callbacks.throughput import ThroughputLogger
from src.checks.codes import Severity


def default_callbacks(
    ignore: Sequence[str] | str = (),
    severity: Mapping[str, Severity] | None = None,
    max_skips: int = 0,
    latch: bool | None = None,
) -> list[Callback]:
    """Every guard. Each has `findings`.

    Args:
        ignore: Codes of findings to silence.
        severity: New severities by code, such as {overfitting: error}.
        max_skips: How many non-finite updates to skip before the run is stopped.
        latch: Judge NaNs on the device, and read the verdict when logging. Unless set, on CUDA only.
    """
    return [
        NaNGuard(ignore, severity, max_skips, latch),
        StepOrderGuard(ignore, severity),
        LearningGuard(ignore, severity),
        GradNormLogger(ignore, severity),
        ThroughputLogger(ignore, severity),
    ]
