from lightning import Callback


class LeanCallback(Callback):
    """Lightning spends several microseconds on every hook of every callback, unless the hook is None."""

    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]
