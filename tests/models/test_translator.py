import itertools

import pytest
import sacrebleu
import torch
from toys import make_trainer

import lightning_collate as lc
from lightning_collate.models.translation_networks import beam_search

SOURCES = [[1, 5, 6, 7, 8, 9, 2], [1, 4, 2], [1, 9, 9, 3, 2]]
architectures = pytest.mark.parametrize("architecture", ["transformer", "gru"])


def untrained(architecture):
    torch.manual_seed(0)
    return lc.Translator(vocab_size=10, hidden_size=16, architecture=architecture).double().eval()


@architectures
@pytest.mark.parametrize("beam_size", [1, 3, 20])
@torch.no_grad()
def test_a_sentence_comes_out_the_same_alone_or_in_a_batch(architecture, beam_size):
    model = untrained(architecture)
    together = model.translate(lc.collate_variable_length(SOURCES)[0], beam_size)
    assert together == [model.translate(torch.tensor([row]), beam_size)[0] for row in SOURCES]


@architectures
@torch.no_grad()
def test_greedy_decoding_from_the_cache_equals_running_the_whole_prefix(architecture):
    model, source, naive = untrained(architecture), torch.tensor(SOURCES[:1]), []
    for _ in range(8):
        naive.append(2 + int(model(source, torch.tensor([[*naive, 3]]))[-1, 2:].argmax()))
    assert model.translate(source, 1)[0][:8] == list(itertools.takewhile((2).__ne__, naive))


@pytest.mark.parametrize("seed", range(5))
def test_a_beam_wide_enough_finds_the_best_sentence(seed):
    table = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed)).log_softmax(1)
    eos, sos, limit = 0, 1, 3

    def score(words):
        path = [sos, *words, eos][: limit + 1]
        return sum(table[a, b] for a, b in itertools.pairwise(path)) / (len(words) + 1)

    sentences = [list(s) for n in range(limit + 1) for s in itertools.product((1, 2, 3), repeat=n)]
    options = {"beam_size": 64, "sos_id": sos, "eos_id": eos}
    [found] = beam_search(
        lambda last, state: (table[last], state), [], torch.tensor([limit]), **options
    )
    assert score(found) == pytest.approx(max(map(score, sentences)))


@architectures
def test_it_learns_and_its_scores_are_sacrebleus_on_the_written_text(architecture):
    torch.manual_seed(0)
    datamodule = lc.Seq2SeqDataModule(test_fraction=0.01, batch_size=32)
    model = lc.Translator(
        **datamodule.data_info, architecture=architecture, hidden_size=48, layers=1, lr=0.01
    )
    gather = lc.GatherPredictions()
    trainer = make_trainer(max_epochs=2, limit_val_batches=0, callbacks=[gather])
    trainer.fit(model, datamodule)
    [scores] = trainer.test(model, datamodule, verbose=False)
    trainer.predict(model, datamodule)
    texts = datamodule.decode(gather.predictions)
    references = [datamodule.references("test", list(range(len(texts))))]
    assert scores["test/bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, references).score)
    assert scores["test/chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, references).score)
    assert scores["test/bleu"] > 10


def test_the_loss_is_a_mean_over_tokens_however_they_are_batched():
    pairs = [([1, 3, 2], [2]), ([1, 4, 4, 2], [3, 4, 5, 6, 7, 8, 9, 3, 2])]
    model = untrained("transformer").float()
    losses = [
        make_trainer().validate(model, lc.Seq2SeqDataModule(val_dataset=pairs, batch_size=size))[0]
        for size in (1, 2)
    ]
    assert losses[0]["val/loss"] == pytest.approx(losses[1]["val/loss"])


class Parrot(lc.Translator):
    def translate(self, source, beam_size=None):
        return [self.answer] * len(source)


def bleu_of(answer, pairs):
    training = [("words", target) for _, target in pairs] + [("more", answer)]
    datamodule = lc.Seq2SeqDataModule(train_dataset=training, test_dataset=pairs)
    model = Parrot(**datamodule.data_info, hidden_size=8, layers=1)
    model.answer = datamodule.tokenizer.encode(answer, add_special_tokens=False).ids
    return make_trainer().test(model, datamodule, verbose=False)[0]["test/bleu"]


def test_bleu_follows_the_script():
    answer, reference = "我今天下午想去图书馆看书。", "我今天下午想去图书馆看报。"
    wanted = sacrebleu.corpus_bleu([answer], [[reference]], tokenize="zh").score
    assert bleu_of(answer, [("a", reference)]) == pytest.approx(wanted) and wanted > 80


def test_bleu_takes_every_translation_of_a_source():
    translations = ["Je suis vraiment très fatigué ce soir.", "Ce soir, je n'en peux plus du tout."]
    assert bleu_of(translations[1], [("Tired", each) for each in translations]) == pytest.approx(
        100
    )
