"""The files that a cache entry keeps about itself."""

from typing import Any

MANIFEST_FILE = "manifest.json"  # It is written last, so an entry that has one is finished.
ABOUT_FILE = "about.json"  # A few words for `lmkiln cache` to show.
PROGRESS_FILE = ".progress.json"  # Where a builder may note which of its files are finished.
BOOKKEEPING = (MANIFEST_FILE, ABOUT_FILE)

Manifest = dict[str, Any]  # What the entry's builder returned, with the files' "checksums" and "sizes".
