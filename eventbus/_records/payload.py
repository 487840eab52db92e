"""The base of the small values that events carry."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast, dataclass_transform

import attrs

from eventbus._records.record import Record


@dataclass_transform(frozen_default=True, field_specifiers=(attrs.field,))
class Payload(Record):
    # Whether a public, optional field of this class is still traced as one key for each field.
    _always_flat: ClassVar[bool] = False
    # Whether a mapping is the first field's value. Otherwise it holds the fields by name.
    _holds_mapping: ClassVar[bool] = False

    @classmethod
    def _coerce(cls, value: Any) -> Self:
        """Return `value` as this class: a bare value stands for the first field."""
        if issubclass(type(value), cls):
            return cast(Self, value)
        if type(value) not in (str, list) and not cls._holds_mapping and issubclass(type(value), Mapping):
            return cls._from_mapping(value)
        return cls(value)  # type: ignore[call-arg]

    @classmethod
    def _from_mapping(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**fields)

    def _with(self, **changes: Any) -> Self:
        return type(self)(**self._values() | changes)
