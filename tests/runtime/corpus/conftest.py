import pytest

from latechunk_cli import main


@pytest.fixture(autouse=True)
def working_directory(models, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def build_embed_arguments(models):
    bundle = str(models.get_bundle("modernbert-tiny", "int8"))
    return lambda *arguments, output="index": ["embed", *arguments, "-o", output, "--model", bundle]


@pytest.fixture
def embed(build_embed_arguments):
    return lambda *arguments, **options: main(build_embed_arguments(*arguments, **options))
