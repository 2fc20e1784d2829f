"""Resource limits of the server. Each default is set above real use."""

from dataclasses import dataclass

from deixis.core.errors import DeixisError

MEGABYTE = 1_000_000


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 64 * MEGABYTE  # of one request
    held_bytes: int = 2000 * MEGABYTE  # of all requests in progress
    pixels: int = 120_000_000
    size: int = 1600  # the short side that a request may ask for, or the model's if larger
    labels: int = 2000
    label_characters: int = 50_000  # in all
    queue: int = 64  # requests that wait for the model
    silent_seconds: float = 20  # for a request's headers, and between two parts of its body
    upload_seconds: float = 300

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise DeixisError(f"{name} must be above zero, got {value!r}.")
