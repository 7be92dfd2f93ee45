import runpy
import subprocess
import sys

import pytest

from support import ROOT

RECIPES = [ROOT / f"examples/{name}_retrieval.py" for name in ("langchain", "llama_index")]
TENANTS = {"bakery": "4,250", "dental clinic": "6,900", "bookshop": "3,100"}
# Each paragraph is one chunk in both recipes, and only the first names the tenant.
OPENING = (
    "This commercial lease is made on the first of March between Stonegate Property Holdings and "
    "the tenant, who will operate a {tenant} on the premises for a term of five years."
)
RENT = "The monthly rent is ${rent}, payable in advance on the first day of each month."


@pytest.fixture
def lease_directory(tmp_path):
    for index, (tenant, rent) in enumerate(TENANTS.items()):
        text = f"{OPENING.format(tenant=tenant)}\n\n{RENT.format(rent=rent)}\n"
        (tmp_path / f"lease-{index}.txt").write_text(text)
    return tmp_path


def format_question(tenant):
    return f"How much is the monthly rent of the {tenant}?"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_recipe_finds_sentence_through_context(models, lease_directory, recipe):
    model = models.get_embedder("real", "int8")
    retrieve_passage = runpy.run_path(recipe)["retrieve_passage"]
    for index, (tenant, rent) in enumerate(TENANTS.items()):
        passage = retrieve_passage(model, lease_directory, format_question(tenant))
        assert passage == f"lease-{index}.txt: {RENT.format(rent=rent)}"


def test_independent_embedding_misses_sentence(models):
    model = models.get_embedder("real", "int8")
    texts = [RENT.format(rent=rent) for rent in TENANTS.values()]
    texts += [OPENING.format(tenant=tenant) for tenant in TENANTS]
    vectors = [embedding.vectors[0] for embedding in model.embed_documents([t] for t in texts)]
    queries = model.embed_queries(map(format_question, TENANTS))
    top_indices = (vectors @ queries.T).argmax(axis=0).tolist()
    # The rent sentences name no tenant, so one of three can match by chance.
    assert sum(top_index == index for index, top_index in enumerate(top_indices)) <= 1


def test_recipes_run_as_scripts_without_network(models, lease_directory):
    """A fresh interpreter, so that the audit hook also covers the frameworks' imports."""
    code = f"""
import runpy, sys
network_events = []
def reject_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        network_events.append((event, arguments))  # the libraries catch the exception
        raise OSError("the network is disabled")
sys.addaudithook(reject_network)
for recipe in {list(map(str, RECIPES))}:
    runpy.run_path(recipe, run_name="__main__")
assert not network_events, network_events
"""
    bundle = models.get_bundle("modernbert-tiny", "float")
    command = [sys.executable, "-c", code, bundle, lease_directory, "Rent?"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("lease-")) == (0, 2), result.stderr
