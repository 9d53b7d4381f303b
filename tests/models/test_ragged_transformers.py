import copy

import numpy as np
import pytest
import torch
import transformers

import lightning_collate as lc
from lightning_collate.datamodules.lm import collators
from lightning_collate.models.ragged_transformers import in_one_row

SIZE = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = SIZE | {"intermediate_size": 16, "num_key_value_heads": 1, "initializer_range": 0.5}
IDS = [np.arange(3, 3 + length) for length in (5, 9, 2, 7, 4)]
SAMPLES = [{"input_ids": ids, "labels": np.where(ids > 3, ids, -100)} for ids in IDS]


def network(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **(SIZE if kind == "gpt2" else WIDE), **options
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_any_layout_gives_the_loss_and_gradient_of_each_sample_alone(kind):
    if kind == "gpt2":
        pytest.importorskip("transformers", "5", reason="its GPT-2 keeps its own attention")
    ours = copy.deepcopy(plain := network(kind))
    assert lc.use_ragged_attention(ours)
    padded, rows = collators.padded(SAMPLES, 0), collators.in_shared_rows(SAMPLES, 16, 0)
    expected = plain(**padded).loss
    gradient = torch.autograd.grad(expected, list(plain.parameters()))
    by_positions = {key: rows[key] for key in ("input_ids", "position_ids", "labels", "use_cache")}
    for batch in (padded, rows, by_positions, in_one_row(padded), in_one_row(rows)):
        torch.testing.assert_close(loss := ours(**batch).loss, expected)
        found = torch.autograd.grad(loss, list(ours.parameters()))
        torch.testing.assert_close(found, gradient, atol=1e-4, rtol=1e-4)
    assert ours(**in_one_row(rows)).logits.shape[1] == sum(len(ids) - 1 for ids in IDS)
    prompts = collators.left_padded_prompts([{"input_ids": ids} for ids in IDS], 0)
    assert torch.equal(
        *(m.generate(**prompts, max_new_tokens=3, pad_token_id=0) for m in (ours, plain))
    )


@pytest.mark.parametrize(
    ("kind", "options"), [("mistral", {"sliding_window": 64}), ("gemma2", {"head_dim": 8})]
)
def test_a_model_that_needs_more_keeps_its_own(kind, options):
    before = (model := network(kind, **options)).config._attn_implementation
    assert not lc.use_ragged_attention(model) and model.config._attn_implementation == before


def test_rows_carry_the_offsets_that_flash_attention_takes():
    batch = collators.in_shared_rows(SAMPLES, 16, 0)
    assert batch["cu_seq_lens_q"].tolist() == [0, 5, 14, 16, 23, 27, 32]
    assert (batch["cu_seq_lens_k"].dtype, batch["max_length_k"]) == (torch.int32, 9)


def test_the_model_takes_a_dtype_and_an_attention():
    model = lc.LanguageModel(vocab_size=30, dtype="bfloat16", attn_implementation="eager")
    assert (model.network.dtype, model.network.config._attn_implementation) == (
        torch.bfloat16,
        "eager",
    )
    with pytest.raises(lc.InputError, match="attn_implementation='nope'"):
        lc.LanguageModel(vocab_size=30, attn_implementation="nope")
