"""Add a bundle to a standard Triton model repository, and find latechunk's models in one."""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path

from latechunk.bundle.loader import Bundle, list_bundle_files
from latechunk.bundle.manifest import MANIFEST_FILE
from latechunk.core.requests import validate_range
from latechunk.errors import LatechunkError
from latechunk.protocol import MODEL_NAME, validate_model_name
from latechunk.server.config import ServerConfig
from latechunk.utils.atomic_write import list_files, require_local_path, write_atomically

_CONFIG_FILE = "config.pbtxt"
_PROXY_MODULES = ("model", "channel", "dispatcher", "inputs", "metrics", "supervisor")
_MAX_VERSION = 2**63 - 1
_VERSION_PATTERN = re.compile(r"[1-9][0-9]*")
_PINNED_VERSION_PATTERN = re.compile(
    r"^\s*version_policy[\s:{]+specific[\s:{]+versions[\s:\[]+([0-9]+)", re.MULTILINE
)


@dataclass(frozen=True)
class DeployedModel:
    """One version of the model in `directory`, which is a child of a repository."""

    directory: Path
    version: int

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def bundle_directory(self) -> Path:
        return self.directory / str(self.version) / "bundle"


def deploy_bundle(
    bundle: Path,
    repository: Path,
    config: ServerConfig | None = None,
    *,
    name: str = MODEL_NAME,
    version: int | None = None,
) -> DeployedModel:
    """Atomically make a copy of `bundle` the served version of the model `name` in `repository`.

    Other models and other versions are kept.

    Args:
        config: The model's parameters, which replace the previous ones.
        version: The version to write. The default is the served one, or 1 for a new model.
    """
    require_local_path(repository)
    directory = repository / validate_model_name(name)
    if (repository / MANIFEST_FILE).is_file() or (repository / _CONFIG_FILE).is_file():
        raise LatechunkError(f"{repository} is a bundle or a single model, and not a repository")
    if version is not None:
        validate_range("version", version, 1, _MAX_VERSION)
    Bundle(bundle).verify_checksums()
    list_replaceable = partial(_list_replaceable_files, version=version)
    with write_atomically(directory, list_replaceable) as staging_directory:
        model = DeployedModel(staging_directory, version or _find_served_version(directory))
        for other_version in set(_list_versions(directory)) - {model.version}:
            shutil.copytree(
                directory / str(other_version),
                staging_directory / str(other_version),
                symlinks=True,
                copy_function=_link_or_copy_file,
            )
        _write_proxy(model, name, config or ServerConfig())
        for file_name in list_bundle_files(bundle):
            (model.bundle_directory / file_name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(bundle / file_name, model.bundle_directory / file_name)
    return DeployedModel(directory, model.version)


def link_bundle(bundle: Path, repository: Path, config: ServerConfig) -> DeployedModel:
    """Write the default model with `config` to `repository`, with a symlink to `bundle`."""
    model = DeployedModel(repository / MODEL_NAME, 1)
    _write_proxy(model, model.name, config)
    model.bundle_directory.symlink_to(bundle.absolute())
    return model


def list_models(repository: Path) -> list[DeployedModel]:
    """Return the served version of each of latechunk's models in `repository`, by name.

    The default model is first. A bundle, or a directory that does not exist, has none.
    """
    directories = (path.parent for path in repository.glob(f"[!.]*/{_CONFIG_FILE}"))
    models = [
        DeployedModel(directory, _find_served_version(directory))
        for directory in directories
        if _is_latechunk_model(directory)
    ]
    return sorted(models, key=lambda model: (model.name != MODEL_NAME, model.name))


def validate_model(model: DeployedModel) -> None:
    """Reject `model` if it lacks its version, or the proxy, as one from an earlier release does."""
    if model.version not in _list_versions(model.directory):
        raise LatechunkError(
            f"{model.directory / _CONFIG_FILE} selects version {model.version}, which does not "
            "exist: run `latechunk deploy` with the --version to serve"
        )
    for path in _list_proxy_files(model.version):
        if not (model.directory / path).is_file():
            repository = model.directory.parent
            command = ["deploy", str(model.bundle_directory), "-o", str(repository)]
            raise LatechunkError(
                f"the repository {repository} has no {model.name}/{path}. Deploy it again, with "
                f"its settings: latechunk {shlex.join([*command, '--name', model.name])}"
            )


def _write_proxy(model: DeployedModel, name: str, config: ServerConfig) -> None:
    """Write the proxy, and a `config.pbtxt` with `name` and `config` that serves `model`."""
    for path in _list_proxy_files(model.version):
        source = resources.files("latechunk_proxy").joinpath(Path(path).name)
        (model.directory / path).parent.mkdir(parents=True, exist_ok=True)
        (model.directory / path).write_bytes(source.read_bytes())
    config_path = model.directory / _CONFIG_FILE
    lines = [config_path.read_text("utf-8").replace(f'name: "{MODEL_NAME}"', f'name: "{name}"')]
    if model.version < max(_list_versions(model.directory)):  # Triton's default is the highest
        lines.append(f"version_policy {{ specific {{ versions: [{model.version}] }} }}\n")
    for key, text in config.to_parameters().items():
        lines.append(
            f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(text)} }} }}\n'
        )
    config_path.write_text("".join(lines), "utf-8")


def _list_proxy_files(version: int) -> list[str]:
    return [_CONFIG_FILE, "warmup/probe", *(f"{version}/{name}.py" for name in _PROXY_MODULES)]


def _list_versions(directory: Path) -> list[int]:
    names = (path.name for path in directory.glob("*/"))
    return [int(name) for name in names if _VERSION_PATTERN.fullmatch(name)]


def _find_served_version(directory: Path) -> int:
    """Return the version that Triton serves: the one in `config.pbtxt`, or else the highest."""
    config_path = directory / _CONFIG_FILE
    config_text = config_path.read_text("utf-8", "replace") if config_path.is_file() else ""
    match = _PINNED_VERSION_PATTERN.search(config_text)
    return int(match[1]) if match else max(_list_versions(directory), default=1)


def _is_latechunk_model(directory: Path) -> bool:
    """Either file suffices, so that a damaged model is reported and can be replaced."""
    markers = f"[1-9]*/bundle/{MANIFEST_FILE}", "[1-9]*/supervisor.py"
    return any(directory.glob("warmup/probe")) and any(
        any(directory.glob(marker)) for marker in markers
    )


def _list_replaceable_files(directory: Path, version: int | None) -> set[str]:
    """Return the files in `directory` that a deployment of `version` rewrites or keeps."""
    if not _is_latechunk_model(directory):
        return set()
    model = DeployedModel(directory, version or _find_served_version(directory))
    other_versions = set(map(str, _list_versions(directory))) - {str(model.version)}
    return {
        *_list_proxy_files(model.version),
        *(f"{model.version}/bundle/{name}" for name in list_bundle_files(model.bundle_directory)),
        *(
            path
            for path in list_files(directory)
            if path.partition("/")[0] in other_versions or "__pycache__/" in path
        ),
    }


def _link_or_copy_file(source: str, destination: str) -> None:
    """A hard link saves copying gigabytes of weights, but object store mounts have none."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
