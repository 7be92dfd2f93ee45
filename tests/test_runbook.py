"""The commands of docs/runbook.md, in order, against a real server."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

from latechunk import Client
from latechunk_cli import main
from support import ROOT, launch_server, read_index_rows

DOCUMENTS = {
    "corpus/lease.txt": "The notice period is two months. Rent is due on the first.",
    "corpus/expired.txt": "This offer has expired.",
    "additions/pump.txt": "Prime the pump before use.",
}


def test_runbook_upgrades_rolls_back_and_migrates(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bundle-1").symlink_to(models.get_bundle("modernbert-tiny", "float"))
    Path("bundle-2").symlink_to(models.get_bundle("modernbert-tiny", "int8"))
    Path("bundle-next").symlink_to(models.get_bundle("tiny", "int8"))
    for name, text in DOCUMENTS.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/runbook.md").read_text(), re.DOTALL)

    address, served_precisions = "", []
    with ExitStack() as stack:
        for line in "".join(blocks).splitlines():
            match shlex.split(line.replace("$SERVER", address)):
                case ["latechunk", "serve", repository]:
                    stack.close()
                    address = stack.enter_context(launch_server(repository, [])).address
                    with Client(address, model="search") as client:
                        served_precisions.append(client.info.precision)
                case [program, *arguments]:
                    assert (program, main(arguments)) == ("latechunk", 0), line

    assert served_precisions == ["int8", "float", "float"]
    assert Path("repository/search/2/bundle").is_dir()
    old_rows, new_rows = read_index_rows("index"), read_index_rows("index-next")
    assert set(new_rows["document"].to_pylist()) == {"corpus/lease.txt", "additions/pump.txt"}
    assert new_rows["text"].equals(old_rows["text"])
    assert not new_rows["vector"].equals(old_rows["vector"])
