"""The one error that reparameterization raises."""


class ReparamError(ValueError):
    """A model cannot be expanded or fused. The message says why."""
