"""Networks by name."""

from .factory import create_model, traits

__all__ = ["create_model", "traits"]
