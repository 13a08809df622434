"""The Python file from which `feast apply` makes a view for a model's output."""

import re

from hybridpca.core.model import Model
from hybridpca.errors import SettingError

_RESERVED = ("components", "model_version", "event_timestamp")
_TEMPLATE = """\
from feast import Entity, FeatureView, Field, FileSource, PushSource, ValueType
from feast.types import Array, Float32, Int64, String

entity = Entity(name={entity!r}, join_keys=[{entity!r}], value_type=ValueType.STRING)

# Feast wants a batch source behind each push source. Nothing reads it unless you ask for historical features.
history = FileSource(name="{view}_history", path="data/{view}.parquet", timestamp_field="event_timestamp")

view = FeatureView(
    name="{view}",
    description={description!r},
    entities=[entity],
    schema=[
        Field(name={entity!r}, dtype=String),
        Field(name="components", dtype=Array(Float32)),
        Field(name="model_version", dtype=Int64),
    ],
    source=PushSource(name="{view}_push", batch_source=history),
    tags={tags!r},
)
"""


def feast_definitions(model: Model, view: str, entity: str) -> str:
    for option, name in {"--view": view, "--entity": entity}.items():
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name in _RESERVED:
            raise SettingError(
                f"{option} is {name!r}, but must be a letter and then letters, digits or _, and none of "
                f"{', '.join(_RESERVED)}. Choose another name; it need not be a column's."
            )
    description = f"{model.n_features} features reduced to {model.n_outputs} by hybridpca."
    facts = {"method": model.method, "width": model.n_outputs, "from_version": model.version}
    tags = {name: str(value) for name, value in facts.items()}
    return _TEMPLATE.format(view=view, entity=entity, description=description, tags=tags)
