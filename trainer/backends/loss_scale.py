"""Dynamic loss scaling for fp16. Unlike torch's GradScaler, it lets the loop retry an overflowed step."""

_FIRST_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 1000


class LossScale:
    """The factor on the loss, which halves after an overflow and doubles after many good steps."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.value = _FIRST_SCALE if enabled else 1.0

    def after_overflow(self) -> None:
        self.value = max(1.0, self.value / 2)

    def after_update(self, updates: int) -> None:
        # Growing by the count of updates leaves the scale itself as the only state to save.
        if self.enabled and updates % _STEPS_BEFORE_GROWTH == 0:
            self.value *= 2
