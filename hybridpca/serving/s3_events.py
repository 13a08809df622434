"""An AWS Lambda function that copies a store's models to Redis: hybridpca.serving.s3_events.handler."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_plus

from hybridpca.errors import SettingError
from hybridpca.store.redis_models import RedisModels
from hybridpca.store.snapshots import Store

STORE_VARIABLE, REDIS_VARIABLE = "HYBRIDPCA_STORE", "HYBRIDPCA_REDIS"


def handler(event: Mapping[str, Any], context: object = None) -> dict[str, list[int]]:
    """An event only says where to look. Redis gets the current model, so their order and number do not matter."""
    root, models = Store(_setting(STORE_VARIABLE)), RedisModels(_setting(REDIS_VARIABLE))
    objects = (record["s3"] for record in event.get("Records", ()) if "s3" in record)
    places = {f"s3://{one['bucket']['name']}/{unquote_plus(one['object']['key'])}" for one in objects}
    updated = []
    for store in filter(None, map(root.pointed_to_by, places)):
        models.claim(root.folder.place)
        if models.put(snapshot := store.read()):
            updated.append(snapshot.model.version)
    return {"updated": updated}


def _setting(variable: str) -> str:
    if not (value := os.environ.get(variable)):
        raise SettingError(f"${variable} is not set. The function needs ${STORE_VARIABLE} and ${REDIS_VARIABLE}.")
    return value
