"""What is wrong with a data set: unreadable files, copies, leaks, contradicting labels, balance and sizes."""

from .check import check_index
from .wording import brief, describe

__all__ = ["brief", "check_index", "describe"]
