import errno
import threading

import pytest

from forge_rl.components import StateWrite
from forge_rl.config import CheckpointConfig
from forge_rl.errors import RunError
from forge_rl.records import Progress
from forge_rl.runs.checkpoints import Checkpoints


def touch(folder):
    (folder / "weights").touch()


def checkpoints(folder, save_state=touch, in_background=True, **settings):
    def begin(partial):
        return StateWrite(lambda: save_state(partial) or {}, in_background)

    return Checkpoints(CheckpointConfig(**settings), folder, touch, begin)


def saved(folder):
    return sorted(str(file.parent.relative_to(folder)) for file in folder.rglob("weights"))


def test_checkpoints_are_pruned_and_exports_are_not(tmp_path):
    writer = checkpoints(tmp_path, every=2, keep=2, export_every=2)
    for step in range(1, 8):
        writer.after_step(Progress(step), last=step == 7)
    exports = [f"exports/step_{step}" for step in (2, 4, 6)]
    assert saved(tmp_path) == ["checkpoints/step_6", "checkpoints/step_7", *exports, "model"]


def test_by_the_clock(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr("forge_rl.runs.checkpoints.time.monotonic", lambda: now)
    writer = checkpoints(tmp_path, every=None, every_minutes=1.0, keep=9)
    for step in range(1, 8):
        now += 25
        writer.after_step(Progress(step), last=False)
    writer.wait()
    assert saved(tmp_path) == ["checkpoints/step_3", "checkpoints/step_6"]


def test_a_checkpoint_gets_its_name_and_prunes_only_once_its_write_has_ended(tmp_path):
    may_end = threading.Semaphore()

    def save_state(folder):
        assert may_end.acquire(timeout=60)
        touch(folder)

    writer = checkpoints(tmp_path, save_state, every=2, keep=1)
    for step in range(1, 6):
        writer.after_step(Progress(step), last=False)
    assert (writer.is_writing, saved(tmp_path)) == (True, ["checkpoints/step_2"])
    may_end.release()
    writer.wait()
    assert saved(tmp_path) == ["checkpoints/step_4"]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_full_disk_keeps_the_last_checkpoint(in_background, tmp_path):
    def save_state(folder):
        touch(folder)
        if "step_2" in str(folder):
            raise OSError(errno.ENOSPC, "No space left on device")

    writer = checkpoints(tmp_path, save_state, in_background, every=1, keep=1)
    writer.after_step(Progress(1), last=False)
    with pytest.raises(RunError, match="No space"):
        for step in (2, 3) if in_background else (2,):
            writer.after_step(Progress(step), last=False)
    assert saved(tmp_path) == ["checkpoints/step_1"]
