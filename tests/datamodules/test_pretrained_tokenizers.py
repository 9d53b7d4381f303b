import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import lightning_collate as lc

PAIRS = [("a b", "b"), ("b a b", "a a"), ("a", "b b a b")]
PIECES = ["<pad>", "</s>", "<unk>", "<s>", "▁", "▁a", "▁b", *"<>/pads"]


def saved_unigram(folder, template):
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = [("</s>", 1), ("<s>", 3)]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def ids_of(datamodule):
    return [[side.tolist() for side in pair] for pair in datamodule.datasets["train"]]


def datamodule_of(tokenizer, pairs=PAIRS, **options):
    return lc.Seq2SeqDataModule(
        train_dataset=pairs, val_dataset=pairs, tokenizer=tokenizer, **options
    )


@pytest.mark.parametrize("template", ["$A </s>", "<s> $A </s>"])
def test_the_ids_are_the_tokenizers_own_also_when_cut(tmp_path, template):
    tokenizer = saved_unigram(tmp_path, template)
    assert ids_of(datamodule_of(tmp_path)) == [[tokenizer.encode(t).ids for t in p] for p in PAIRS]
    tokenizer.enable_truncation(3)
    cut = datamodule_of(tmp_path, max_length=3)
    assert ids_of(cut) == [[tokenizer.encode(text).ids for text in pair] for pair in PAIRS]


def test_a_target_always_ends_in_eos(tmp_path):
    saved_unigram(tmp_path, "<s> $A")
    assert ids_of(datamodule_of(tmp_path))[0] == [[3, 5, 6], [3, 6, 1]]


def test_a_checkpoint_that_was_trained_on_our_markers_keeps_them(tmp_path):
    saved_unigram(tmp_path, "$A </s>")
    datamodule = datamodule_of(tmp_path)
    datamodule.load_state_dict(datamodule.state_dict())
    assert ids_of(datamodule)[0] == [[5, 6, 1], [6, 1]]
    state = {"format_version": 1, "batch_size": 64, "data": datamodule.data_identity()}
    datamodule.load_state_dict(state)
    assert ids_of(datamodule)[0] == [[3, 5, 6, 1], [6, 1]]
    later = datamodule_of(tmp_path)
    later.load_state_dict(datamodule.state_dict())
    assert ids_of(later) == ids_of(datamodule)


def test_a_marker_that_is_written_in_a_text_stays_text(tmp_path):
    saved_unigram(tmp_path, "$A </s>")
    datamodule = datamodule_of(tmp_path, [("a <pad> b", "b</s>a")])
    pieces = ["".join(PIECES[n] for n in side[:-1]) for side in ids_of(datamodule)[0]]
    assert pieces == ["▁a▁<pad>▁b", "▁b</s>a"]
    assert all(n > 3 for side in ids_of(datamodule)[0] for n in side[:-1])


def test_another_special_token_in_a_text_is_found_as_the_tokenizer_finds_it(tmp_path):
    tokenizer = saved_unigram(tmp_path, "$A </s>")
    tokenizer.add_special_tokens(["<mask>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    [[source, _]] = ids_of(datamodule_of(tmp_path, [("a <mask> b", "b")]))
    assert source == tokenizer.encode("a <mask> b").ids and len(PIECES) in source


@pytest.mark.hub
def test_t5_takes_our_batches_as_it_takes_its_own():
    transformers = pytest.importorskip("transformers")
    name, pairs = "google-t5/t5-small", [("Go!", "Va !"), ("I like tea.", "J'aime le thé.")]
    pairs += [("I <extra_id_0> tea.", "<extra_id_0> like <extra_id_1>")]
    [((x, y), _)] = datamodule_of(name, pairs, group=False).val_dataloader()
    sources, targets = map(list, zip(*pairs, strict=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    own = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    assert torch.equal(x, own["input_ids"]) and torch.equal(y, own["labels"])
