"""Batched beam search. A beam of 1 is greedy decoding."""

from collections.abc import Callable

import torch
from torch import Tensor

NextToken = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]


def beam_search(
    next_token: NextToken,
    state: list[Tensor],
    limits: Tensor,
    *,
    beam_size: int,
    sos_id: int,
    eos_id: int,
) -> list[list[int]]:
    """Each sentence's best tokens by mean log-probability, without EOS, at most `limits[i]`.

    `next_token(tokens (N,), state)` gives log-probabilities `(N, vocabulary)` and the next state,
    whose tensors are batch first. No step looks across sentences, so batch mates do not matter.
    """
    device = limits.device
    results: list[list[int]] = [[] for _ in limits]
    sentences = torch.arange(len(limits), device=device)
    tokens = torch.full((len(limits), 1, 1), sos_id, device=device)  # (sentences, beams, steps)
    scores = torch.zeros(len(limits), 1, device=device, dtype=torch.float32)
    ended = torch.zeros_like(scores, dtype=torch.bool)
    while len(sentences):
        count, beams, steps = tokens.shape
        choices, state = next_token(tokens[:, :, -1].flatten(), state)
        choices = choices.view(count, beams, -1)
        # A beam that has ended keeps its score and its place, by repeating EOS for free.
        choices = choices.masked_fill(ended[:, :, None], -torch.inf)
        choices[:, :, eos_id].masked_fill_(ended, 0)
        candidates = (scores[:, :, None] + choices).flatten(1)
        scores, best = candidates.topk(min(beam_size, candidates.shape[1]))
        parents = best // choices.shape[2] + beams * torch.arange(count, device=device)[:, None]
        chosen = best % choices.shape[2]
        tokens = torch.cat([tokens.flatten(0, 1)[parents], chosen[:, :, None]], dim=2)
        ended = (chosen == eos_id) | scores.isinf()

        done = ended.all(dim=1) | (limits[sentences] <= steps)
        if done.any():
            lengths = (tokens[done, :, 1:] != eos_id).sum(dim=2)
            winners = (scores[done] / (lengths + 1)).argmax(dim=1)
            finished = zip(sentences[done].tolist(), tokens[done], winners.tolist(), strict=True)
            for sentence, hypotheses, winner in finished:
                results[sentence] = [t for t in hypotheses[winner, 1:].tolist() if t != eos_id]
        sentences, tokens, scores, ended = (t[~done] for t in (sentences, tokens, scores, ended))
        state = [part[parents[~done].flatten()] for part in state]
    return results
