"""A small search, on which an embedder or a reranker is tried: questions, and their answers."""

from functools import cache
from pathlib import Path

import numpy as np

from ..quant import Array
from .embedding import Embedding
from .packing import Packer, prompt_of

FEW = 4  # of the questions, for a reranker, which runs once for each with each answer


@cache
def questions_and_answers() -> tuple[list[str], list[str]]:
    lines = Path(__file__).with_name("questions.txt").read_text("utf-8").splitlines()
    return lines[::2], lines[1::2]


def samples(packer: Packer, more: list[str]) -> list[Array]:
    """Packed texts. A reranker has those of one question in each."""
    framing = packer.framing(prompt_of(packer.config, None))
    asked, answers = questions_and_answers()
    if packer.config.ranks:
        groups = [framing.pairs(question, answers + more) for question in asked[:FEW]]
    else:
        groups = [framing.singles(asked + answers + more)]
    return [packer.packed(group, framing.prompt_length) for group in groups]


def _scores(embedding: Embedding) -> Array:
    """[question, answer]"""
    config = embedding.config
    questions, answers = questions_and_answers()
    usual = prompt_of(config, None)
    if config.ranks:
        rows = [embedding.all_answers(answers[:FEW], each, usual) for each in questions[:FEW]]
        return np.concatenate(rows, axis=1).T
    asking = embedding.all_answers(questions, None, prompt_of(config, "query") or usual)
    found = embedding.all_answers(answers, None, prompt_of(config, "document") or usual)
    scores: Array = asking @ found.T / np.linalg.norm(found, axis=1).clip(1e-30)
    return scores


def search_loss(embedding: Embedding) -> tuple[float, float]:
    """The mean logarithm of the right answer's place; and that of a guess."""
    scores = _scores(embedding)
    places = (scores >= scores.diagonal()[:, None]).sum(axis=1)
    return float(np.log(places).mean()), float(np.log1p(np.arange(len(scores))).mean())
