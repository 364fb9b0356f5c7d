"""Keys that the driver has and its actors need. They travel as arguments: a runtime environment is on the dashboard."""

import os

from raylrl.config.settings import Settings
from raylrl.storage import is_url

FOR_THE_HUB = ("HF_TOKEN",)
FOR_STORAGE = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
FINDS_STORAGE = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")


def keys_for_models(settings: Settings) -> dict[str, str]:
    """For the actors that read or write a model's files."""
    places = [settings.output or os.environ.get("RAYLRL_STORAGE")]
    places += [it for model in settings.models.values() for it in (model.path, model.adapter)]
    names = (*FOR_THE_HUB, *(FOR_STORAGE + FINDS_STORAGE if any(is_url(it or "") for it in places) else ()))
    return {name: os.environ[name] for name in names if os.environ.get(name)}
