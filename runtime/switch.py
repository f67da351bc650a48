"""The panel's switch for the setting `apply`. It has a file of its own, so that the owner's is never rewritten."""

from pathlib import Path

from ..contract import messages
from .json_files import JsonFileError, read_json
from .settings import APPLY, Settings

SWITCH_FORMAT = 1
_FILE_NAME = "panel.json"
_ORIGIN = "the panel"


class ApplySwitch:
    """What the owner has set, in the settings file or the environment, wins over it."""

    def __init__(self, settings: Settings, home: Path) -> None:
        self._settings, self._path = settings, home / _FILE_NAME
        self.is_locked = "apply" in settings.origins
        if self.is_locked or not self._path.exists():
            return
        try:
            stored = read_json(self._path, 1)
            if not isinstance(stored, dict) or stored.get("apply") not in APPLY:
                raise JsonFileError(f"its apply is neither {' nor '.join(APPLY)}.")
            self._take(stored["apply"])
        except JsonFileError as error:
            settings.problems.append(f"{self._path} was not used: {error}")

    def set(self, value: str) -> None:
        """Raises OSError if it cannot be remembered, and then changes nothing."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        messages.write(self._path, {"version": SWITCH_FORMAT, "apply": value})
        self._take(value)

    def _take(self, value: str) -> None:
        self._settings.apply, self._settings.origins["apply"] = value, _ORIGIN
