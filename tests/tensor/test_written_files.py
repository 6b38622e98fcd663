"""A file that we write appears whole, is no more open than its target, and no failure is lost."""

import errno
import io
import os

import pytest
import torch

import torch_npu
from softnpu._base.files import replacing
from support import run_python


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o700, 0o200])
def test_a_draft_is_never_more_open_than_its_target(tmp_path, mode):
    (path := tmp_path / "model.pt").touch()
    path.chmod(mode)
    with replacing(path) as draft:
        draft.write_text("new")
        assert mode_of(draft) == mode & 0o600
    assert (mode_of(path), path.stat().st_size) == (mode, 3)


def test_a_new_file_follows_the_umask(tmp_path):
    with replacing(tmp_path / "new") as draft:
        draft.write_text("new")
    assert mode_of(tmp_path / "new") == 0o644


def test_another_group_does_not_get_the_permissions_of_the_targets(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(errno.EPERM, "not in that group")

    (path := tmp_path / "model.pt").touch(0o640)
    monkeypatch.setattr(os, "chown", refuse)
    with replacing(path) as draft:
        draft.write_text("new")
    assert mode_of(path) == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_group(tmp_path):
    (path := tmp_path / "model.pt").touch(0o640)
    os.chown(path, 1234, 5678)
    with replacing(path) as draft:
        draft.write_text("new")
    assert (path.stat().st_uid, path.stat().st_gid, mode_of(path)) == (1234, 5678, 0o640)


def test_save_async_raises_what_it_can_know(tmp_path, monkeypatch):
    (closed := io.BytesIO()).close()
    (protected := tmp_path / "protected.pt").write_text("earlier")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write any file
    with protected.open("rb") as read_only:
        for target, error in [
            (tmp_path, IsADirectoryError),
            (tmp_path / ("long" * 100), OSError),
            (protected, PermissionError),
            (closed, ValueError),
            (read_only, io.UnsupportedOperation),
            (io.StringIO(), TypeError),
        ]:
            with pytest.raises(error):
                torch_npu.utils.save_async(1, target)
    assert list(tmp_path.iterdir()) == [protected] and protected.read_text() == "earlier"


def test_save_async_fills_a_file_that_is_closed_next(tmp_path):
    torch_npu.utils.save_async(torch.ones(1 << 22), tmp_path / "model.pt")
    with (tmp_path / "optimizer.pt").open("wb") as file:
        torch_npu.utils.save_async(torch.arange(4), file)
    assert torch.load(tmp_path / "optimizer.pt").tolist() == [0, 1, 2, 3]


def test_a_save_that_fails_later_fails_its_process(tmp_path):
    (tmp_path / "model.pt").write_text("earlier")
    result = run_python(
        f"""
        import atexit, multiprocessing, os, resource, signal, sys
        atexit.register(print, "handlers ran")
        import torch, torch_npu

        def save(count):
            torch_npu.utils.save_async(torch.ones(count), "model.pt" if count > 1 else "small.pt")

        os.chdir({str(tmp_path)!r})
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        save(10_000)
        for count in (10_000, 1):
            child = multiprocessing.get_context("fork").Process(target=save, args=[count])
            child.start()
            child.join()
            print(child.exitcode, flush=True)
        save(1)
        """,
        check=False,
    )
    assert (result.returncode, result.stdout) == (1, "1\n0\nhandlers ran\n"), result.stderr
    assert "File too large" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "small.pt"]
    assert (tmp_path / "model.pt").read_text() == "earlier"
