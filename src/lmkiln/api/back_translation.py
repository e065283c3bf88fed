"""The function behind `lmkiln backtranslate`."""

import os
from pathlib import Path
from typing import Any

from lmkiln.api.arguments import Location
from lmkiln.api.display import display
from lmkiln.api.loading import load
from lmkiln.api.training import train
from lmkiln.config.loader import build
from lmkiln.tasks import BackTranslationOptions, procedure_named
from lmkiln.util.events import Reporter
from lmkiln.util.files import name_for


def backtranslate(*tables: Location, **options: Any) -> dict[str, Any]:
    """Trains a translator on pairs, and on `monolingual` text of the target language. Returns its run's summary.

    Repeating the call goes on from where it was stopped.
    """
    settings = build(BackTranslationOptions, options)
    names = [os.fspath(table) for table in tables]
    out = Path(settings.out or f"runs/backtranslate-{name_for(names, settings.model_dump())[:8]}").expanduser()
    with display(live=False) as sink:
        job = procedure_named("backtranslate")(names, settings, out, train, load, Reporter(sink))
        return dict(job.run())
