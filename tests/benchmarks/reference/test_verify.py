import json

import numpy as np
import pytest
import torch

from latechunk_cli import main
from latechunk_export import write_stand_in


def test_layerwise_model_matches_whole_model(models, shape):
    reference_model = models.get_reference_model(shape)
    sequences = [reference_model.encode_query("short"), reference_model.encode_query("long " * 100)]
    with torch.inference_mode():
        model = reference_model.load_whole_model()
        for sequence, actual in zip(
            sequences, reference_model.compute_hidden_states(sequences), strict=True
        ):
            expected = model(input_ids=torch.from_numpy(sequence.ids)[None]).last_hidden_state[0]
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_verify_passes_bundle_and_server(models, shape, capsys):
    bundle, server = str(models.get_bundle(shape, "float")), models.get_server(shape, "float")
    assert main(["verify", bundle]) == 0
    assert main(["verify", bundle, "--server", server.address]) == 0
    assert capsys.readouterr().out.count("same top-1 chunk for 100% of queries") == 2


def test_verify_fails_on_different_weights(models, tmp_path, capsys):
    other_checkpoint = str(write_stand_in(tmp_path, seed=1))
    assert (
        main(["verify", str(models.get_bundle("tiny", "float")), "--checkpoint", other_checkpoint])
        == 1
    )
    assert "FAILED" in capsys.readouterr().out


def test_verify_rejects_server_with_different_model(models, capsys):
    address = models.get_server("modernbert-tiny", "float").address
    assert main(["verify", str(models.get_bundle("tiny", "float")), "--server", address]) == 1
    assert "another vector space" in capsys.readouterr().err


@pytest.mark.parametrize(("order", "expected_status"), [(1, 0), (-1, 1)])
def test_verify_compares_with_reference_file(models, tmp_path, order, expected_status):
    reference_model = models.get_reference_model("tiny")
    chunks, query = ["One.", "", "Two."], "Which?"
    chunk_vectors, query_vector = reference_model.compute_vectors(
        [reference_model.encode_document(chunks), reference_model.encode_query(query)]
    )
    content = {
        "documents": [chunks],
        "queries": [query],
        "document_vectors": [chunk_vectors[::order].tolist()],
        "query_vectors": [query_vector.tolist()],
    }
    (tmp_path / "reference.json").write_text(json.dumps(content))
    bundle = str(models.get_bundle("tiny", "float"))
    assert (
        main(["verify", bundle, "--reference", str(tmp_path / "reference.json")]) == expected_status
    )
