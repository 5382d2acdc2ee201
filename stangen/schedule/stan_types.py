"""The types of Stan data variables, with their shapes and bounds."""

from typing import ClassVar, Self


class StanType:
    """A Stan type. Leading dimensions of `shape` beyond the type's `rank` are array dimensions.

    A size or bound is a number, or a Stan expression of count variables with spaces around its
    operators, such as "n_steps + 1".
    """

    keyword: ClassVar[str]
    rank: ClassVar[int] = 0
    origin: ClassVar[int] = 0  # added to the Python value

    def __init__(
        self, *shape: str | int, lower: float | str | None = None, upper: float | str | None = None
    ) -> None:
        self.shape, self.lower, self.upper = tuple(map(str, shape)), lower, upper

    def with_shape(self, *shape: str) -> Self:
        return type(self)(*shape, lower=self.lower, upper=self.upper)

    def format_argument(self) -> str:
        """Return the unsized type, as in a function signature."""
        dimension_count = len(self.shape) - self.rank
        array = f"array[{',' * (dimension_count - 1)}] " if dimension_count else ""
        return array + self.keyword

    def format_declaration(self, with_bounds: bool = False) -> str:
        """Return the sized type, as in a variable declaration."""
        split = len(self.shape) - self.rank
        outer, inner = ", ".join(self.shape[:split]), ", ".join(self.shape[split:])
        limits = {"lower": self.lower, "upper": self.upper}
        bounds = ", ".join(f"{side}={value}" for side, value in limits.items() if value is not None)
        element = f"{self.keyword}<{bounds}>" if with_bounds and bounds else self.keyword
        return (outer and f"array[{outer}] ") + element + (inner and f"[{inner}]")


class Int(StanType):
    keyword = "int"


class Index(Int):
    """An index from 1 to `upper`. Its Python value counts from 0."""

    origin = 1

    def __init__(self, *shape: str, upper: int | str, lower: int = 1) -> None:
        super().__init__(*shape, lower=lower, upper=upper)


class Real(StanType):
    keyword = "real"


class Vector(StanType):
    keyword, rank = "vector", 1


class Matrix(StanType):
    keyword, rank = "matrix", 2


COUNT = Int(lower=0)
