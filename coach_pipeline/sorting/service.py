"""What the page's requests share: the datasets, the two networks, and what can be undone."""

import threading
import time
import uuid
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from pathlib import Path

from threadpoolctl import threadpool_limits

from coach_pipeline.contract.events import Listener
from coach_pipeline.home.layout import Home
from coach_pipeline.sorting.backbone import Backbone, load_backbone
from coach_pipeline.sorting.finishing import Finishing
from coach_pipeline.sorting.outlining import Outliner
from coach_pipeline.sorting.workspace import Workspace
from coach_runtime.errors import InputError, unknown_name

_IDLE_SECONDS = 3600  # After which another dataset's opening frees this one's memory.
_UNDOABLE = 1000


class Service:
    def __init__(self, home: Home, emit: Listener, only: dict[str, Path] | None = None) -> None:
        """`only` has the folders to offer, by name. By default, those are the home's datasets."""
        self.outliner = Outliner(emit)
        self.finishing = defaultdict[str, Finishing](Finishing)
        self._home = home
        self._emit = emit
        self._only = only
        self._lock = threading.Lock()
        self._loading = threading.Lock()
        self._backbone: Backbone | None = None
        self._workspaces: dict[str, Workspace] = {}
        # Each photo has a thread already, and numpy's own would spin on the browser's cores.
        self._thread_limit = threadpool_limits(1, "blas")
        self._undoes = OrderedDict[str, Callable[[], None]]()

    def names(self) -> list[str]:
        return list(self._only or self._home.dataset_names())

    def workspace(self, name: str) -> Workspace:
        with self._lock:
            if name not in self._workspaces:
                self._open(name)
            self._workspaces[name].used_at = time.monotonic()
            return self._workspaces[name]

    def begin(self, name: str) -> None:
        """Begin to read what the page will show first. Raise InputError if there is nothing."""
        workspace = self.workspace(name)
        titles = workspace.titles()
        if not titles and workspace.is_pile:
            raise InputError(f"There are no images in {workspace.folder}. Give the photos' folder.")
        if not titles:
            raise InputError(
                f"{name} has its labels, and no mark or review batch waits. Put new photos in "
                f"{workspace.folder / 'unlabeled'}, or choose some with `coach review`."
            )
        workspace.collection(next(iter(titles)))

    def remember(self, undo: Callable[[], None]) -> str:
        """Return the token with which `undo` calls it."""
        token = uuid.uuid4().hex
        with self._lock:
            self._undoes[token] = undo
            if len(self._undoes) > _UNDOABLE:
                self._undoes.popitem(last=False)
        return token

    def undo(self, token: str) -> None:
        undo = self._undoes.pop(token, None)
        if not undo:
            raise InputError("That is too long ago to undo. Find the photo under Sorted.")
        undo()

    def close(self) -> None:
        self._thread_limit.restore_original_limits()
        self.outliner.close()
        for workspace in self._workspaces.values():
            workspace.close()
        for finishing in self.finishing.values():
            finishing.close()

    def _open(self, name: str) -> None:
        if name not in self.names():
            raise InputError(unknown_name("dataset", name[:80], self.names()))
        for other, workspace in list(self._workspaces.items()):
            if time.monotonic() - workspace.used_at > _IDLE_SECONDS:
                self._workspaces.pop(other).close()
        folder = self._only[name] if self._only else self._home.dataset(name)
        self._workspaces[name] = Workspace(self._home, name, folder, self._load_backbone)

    def _load_backbone(self) -> Backbone:
        with self._loading:
            if not self._backbone:
                self._backbone = load_backbone(self._emit)
            return self._backbone
