"""Unconstrained positions of constrained draws, without transforming the same values again.

stanli interprets `transform_inits`, at 2 microseconds for each element, so unconstraining the
random effects costs ten times as much as their predictions. They have no constraint. The other
parameters are few, and repeat across blocks of subjects and proposals.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stangen.arrays import Floats, Ints

_MAX_CACHED_POSITIONS = 20_000

_positions: dict[tuple[Hashable, bytes], Floats] = {}


@dataclass
class Unconstrainer:
    model: Any  # a BridgeStan model
    program_key: Hashable
    # The indices of the container elements that need no transform, in a draw and in a position.
    copied: tuple[Ints, Ints] | None = None

    def unconstrain_draw(self, draw: Floats) -> Floats:
        """Raises RuntimeError if `draw` violates a constraint."""
        if self.copied is None:
            position = self.model.param_unconstrain(draw)
            self.copied = self._find_copied_elements(draw, position)
        source, target = self.copied
        key = self.program_key, np.delete(draw, source).tobytes()
        if (cached := _positions.get(key)) is not None:
            position = np.empty(len(cached) + len(target))
            is_copied = np.zeros(len(position), dtype=bool)
            is_copied[target] = True
            position[target], position[~is_copied] = draw[source], cached
            if self._is_position_of(position, draw):
                return position
        position = self.model.param_unconstrain(draw)
        if len(_positions) >= _MAX_CACHED_POSITIONS:
            _positions.clear()
        _positions[key] = np.delete(position, target)
        return np.asarray(position)

    def _find_copied_elements(self, draw: Floats, position: Floats) -> tuple[Ints, Ints]:
        targets = {name: k for k, name in enumerate(self.model.param_unc_names()) if "." in name}
        names = enumerate(self.model.param_names())
        pairs = [(k, targets[name]) for k, name in names if name in targets]
        source, target = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        is_equal = draw[source] == position[target]
        return source[is_equal], target[is_equal]

    def _is_position_of(self, position: Floats, draw: Floats) -> bool:
        """An element may have been equal by chance, and a bound may depend on other data."""
        try:
            error = np.abs(self.model.param_constrain(position) - draw)
        except (RuntimeError, ValueError):
            return False
        return bool((error <= 1e-12 * np.abs(draw)).all())
