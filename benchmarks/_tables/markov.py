"""The tables of docs/papers/markov-chains.md."""

from .common import among, listing, pivot, rows, where


def markov_training() -> str:
    found = rows("sequences-markov", "training")
    adam = among(where(found, optimizer="Adam"), "step", 0, 100, 200, 400, 600, 1000, 2000, 4000)
    muon = among(where(found, optimizer="Muon"), "step", 100, 200, 400, 2000)
    gaps = {"from_unigrams": "From the unigrams", "from_bigrams": "From the bigrams"}
    setting = {"optimizer": "Optimiser", "step": "Step"}
    return listing(adam + muon, **setting, kl="KL from the true row", **gaps)


def markov_positions() -> str:
    found = among(rows("sequences-markov", "positions"), "position", 4, 16, 64, 100)
    return pivot(found, {"method": ""}, "position", "kl")


def markov_orders() -> str:
    scores = {"weight": "Its weight", "kl": "KL from the true row", "told_kl": "If told the order"}
    found = rows("sequences-markov", "orders")
    return listing(found, order="True order", **scores, error="Largest error")


def markov_circuit() -> str:
    layers = {"previous": "Previous token", "probe": "Probe", "matching": "Matching tokens"}
    patch = {"slope": "Patch: slope", "missed": "Patch: missed"}
    return listing(rows("sequences-markov", "circuit"), model="", **layers, **patch)
