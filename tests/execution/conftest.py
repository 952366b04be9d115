import pytest

from mcstudy.execution import backends, scheduler


@pytest.fixture
def in_process(monkeypatch):
    """Run users' files in this process, which saves the start-up time of workers."""
    monkeypatch.setattr(scheduler, "_create_local_backend", lambda *_: backends.InProcessBackend())


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    """Change to an empty directory, and return a function that writes a dict of files into it."""
    monkeypatch.chdir(tmp_path)

    def write_texts(texts):
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write_texts
