"""The inputs of one fit."""

from dataclasses import dataclass

from stangen.dataset.records import Records
from stangen.inference.settings import Settings
from stangen.model.model import Model
from stangen.spec.load import Spec


@dataclass(frozen=True, eq=False)
class Variant:
    """A self-contained job, because a worker shares no files with the client."""

    spec: Spec
    model: Model
    records: Records
    settings: Settings
