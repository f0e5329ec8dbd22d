"""The version that every stored file carries."""

from .errors import InputError

VERSION = 1


def check_version(version: object, what: str) -> None:
    if version != VERSION:
        raise InputError(
            f"{what} has format version {version!r}, and this trickbag reads version {VERSION}. Upgrade trickbag."
        )
