"""A bidirectional GRU encoder, and a GRU decoder that attends to it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_packed_sequence

from lightning_collate.core.sequences import pack_padded_sequence


class AttentionGRU(nn.Module):
    def __init__(self, size: int, layers: int, decoder_layers: int, dropout: float) -> None:
        super().__init__()
        self.encoder = nn.GRU(size, size, layers, batch_first=True, bidirectional=True)
        self.decoder = nn.GRU(size, size, decoder_layers, batch_first=True)
        self.merge_directions = nn.Linear(2 * size, size)
        self.first_hidden = nn.Linear(2 * size, decoder_layers * size)
        self.query = nn.Linear(size, size)
        self.output = nn.Sequential(nn.Linear(2 * size, size), nn.LayerNorm(size))
        self.dropout = nn.Dropout(dropout)

    def encode(self, source: Tensor, mask: Tensor) -> list[Tensor]:
        """The state: the mask, the encoded source, and the decoder's `(B, layers, size)`."""
        packed = pack_padded_sequence(source, mask.sum(1), batch_first=True, enforce_sorted=False)
        encoded, last = self.encoder(packed)
        encoded, _ = pad_packed_sequence(encoded, batch_first=True, total_length=mask.shape[1])
        hidden = self.first_hidden(torch.cat([last[-2], last[-1]], dim=1)).tanh()
        memory = self.merge_directions(self.dropout(encoded))
        return [mask, memory, hidden.unflatten(1, (self.decoder.num_layers, -1))]

    def decode(self, target: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        mask, memory, hidden = state
        outputs, hidden = self.decoder(target, hidden.transpose(0, 1).contiguous())
        context = F.scaled_dot_product_attention(self.query(outputs), memory, memory, mask[:, None])
        combined = self.output(self.dropout(torch.cat([outputs, context], dim=2)))
        return combined, [mask, memory, hidden.transpose(0, 1)]
