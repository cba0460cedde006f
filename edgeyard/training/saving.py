"""Saving checkpoints so that neither a kill nor a second run can harm them."""

import io
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from edgeyard import storage
from edgeyard.storage import folders


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the checkpoint and renames. Lightning's own copies it over from TMPDIR."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        contents = io.BytesIO()  # PyTorch would report a full disk as a bare RuntimeError
        torch.save(checkpoint, contents)
        with storage.replacing(Path(path)) as scratch:
            scratch.write_bytes(contents.getbuffer())


class BestCheckpoint(ModelCheckpoint):
    """Remembers the best loss when a run is resumed in a folder that has been moved."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        best, score = self.format_checkpoint_name({}), state_dict["best_model_score"]
        if score is not None and Path(best).is_file():
            here = dict.fromkeys(("best_model_path", "kth_best_model_path"), best)
            here |= {"dirpath": self.dirpath, "best_k_models": {best: score}}
            super().load_state_dict(state_dict | here)


class FolderLock(lightning.Callback):
    """Locks the folder against other runs until `owner` closes. Calls `check` after locking."""

    def __init__(self, folder: Path, owner: ExitStack, check: Callable[[], object]) -> None:
        self._folder, self._owner, self._check = folder, owner, check

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.is_global_zero:  # the only process that writes
            self._owner.enter_context(folders.locked(self._folder, "training run"))
            self._check()
            for stale in self._folder.glob(f"{storage.SCRATCH_PREFIX}*.ckpt"):
                stale.unlink()  # left by a run that was killed
