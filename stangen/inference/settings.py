"""The sampler settings that a user can set."""

from dataclasses import dataclass

from stangen.errors import InputError


@dataclass(frozen=True)
class Settings:
    chains: int = 4
    seed: int | None = None  # None: a random seed, recorded with the fit
    warmup: int | None = None  # iterations of Stan's warm-up, which replaces the staged one
    draws: int | None = None  # per chain; None: until converged, or 1,000 after Stan's warm-up
    max_draws: int = 8000
    adapt_delta: float | None = None  # None: chosen by the warm-up
    max_treedepth: int = 10
    prior_only: bool = False
    cores: int | None = None  # None: all that this process may use
    threads: int | None = None  # within each chain; None: spare cores, where they are faster

    @property
    def fixed_draws(self) -> int | None:
        return self.draws or (1000 if self.warmup else None)

    def __post_init__(self) -> None:
        minimums = {"chains": 1, "seed": 0, "warmup": 1, "draws": 4, "max_draws": 4}
        for name, minimum in (minimums | {"max_treedepth": 1, "cores": 1, "threads": 1}).items():
            value = getattr(self, name)
            if value is not None and (value != int(value) or value < minimum):
                raise InputError(f"{name} must be an integer of {minimum} or more, not {value}.")
        if self.adapt_delta is not None and not 0 < self.adapt_delta < 1:
            raise InputError(f"adapt_delta must lie between 0 and 1, not {self.adapt_delta}.")
