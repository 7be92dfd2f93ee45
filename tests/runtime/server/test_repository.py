import shlex
import shutil

import pytest

from latechunk import LatechunkError
from latechunk.server.repository import deploy_bundle, list_models, validate_model
from latechunk_cli import main
from support import start_server


@pytest.fixture
def bundle(models):
    return models.get_bundle("tiny", "int8")


def test_deploy_copies_files_and_is_idempotent(bundle, tmp_path):
    for _ in range(2):
        deploy_bundle(bundle, tmp_path)
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))
    for name in ("config.pbtxt", "1/model.py", "1/bundle/model.onnx"):
        assert (tmp_path / "latechunk" / name).is_file()


def test_repository_without_proxy_is_rejected_with_working_deploy_command(bundle, tmp_path):
    deploy_bundle(bundle, tmp_path)
    for module in (tmp_path / "latechunk/1").glob("*.py"):
        if module.name != "model.py":  # the only module of the earlier release
            module.unlink()
    with pytest.raises(LatechunkError, match="Deploy it again") as error:
        start_server(tmp_path).__enter__()
    assert main(shlex.split(str(error.value).rpartition(": latechunk ")[2])) == 0
    with start_server(tmp_path) as server:
        assert server.info.precision == "int8"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_served_versions(repository):
    return [(model.name, model.version) for model in list_models(repository)]


def test_deploy_leaves_other_models_alone(bundle, tmp_path):
    (tmp_path / "ranker/1").mkdir(parents=True)
    (tmp_path / "ranker/config.pbtxt").write_text('backend: "python"')
    (tmp_path / "ranker/1/model.py").write_text("# another team's model")
    deploy_bundle(bundle, tmp_path)
    files = read_files(tmp_path)
    with pytest.raises(LatechunkError, match="would be lost"):
        deploy_bundle(bundle, tmp_path, name="ranker")
    assert read_files(tmp_path) == files
    deploy_bundle(bundle, tmp_path, name="archive-v1.2")
    assert files.items() < read_files(tmp_path).items()
    assert list_served_versions(tmp_path) == [("latechunk", 1), ("archive-v1.2", 1)]


def test_last_deployed_version_is_served_and_others_are_kept(bundle, tmp_path):
    deploy_bundle(bundle, tmp_path, version=9)
    old_files = read_files(tmp_path / "latechunk/9")
    for source, version, expected_version in [
        (bundle, 10, 10),
        (bundle, None, 10),
        (tmp_path / "latechunk/9/bundle", 9, 9),
        (bundle, None, 9),
    ]:
        deploy_bundle(source, tmp_path, version=version)
        assert list_served_versions(tmp_path) == [("latechunk", expected_version)]
        assert read_files(tmp_path / "latechunk/9") == old_files
        assert (tmp_path / "latechunk/10/bundle/model.onnx").is_file()
    shutil.rmtree(tmp_path / "latechunk/9")
    with pytest.raises(LatechunkError, match="selects version 9, which does not exist"):
        validate_model(*list_models(tmp_path))


@pytest.mark.parametrize("name", ["", "..", "../a", "a/b", ".hidden", 'a"b', "a\n", "dépôt"])
def test_deploy_rejects_invalid_name(bundle, tmp_path, name):
    with pytest.raises(LatechunkError, match="model name"):
        deploy_bundle(bundle, tmp_path / "repository", name=name)
    assert not any(tmp_path.iterdir())


def test_deploy_rejects_bundle_as_repository(bundle):
    with pytest.raises(LatechunkError, match="not a repository"):
        deploy_bundle(bundle, bundle)
