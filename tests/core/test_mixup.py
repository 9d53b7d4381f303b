import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from lightning_collate import CollateError, MixupCollator, mixup_loss
from lightning_collate.core.mixup import soft_targets


def samples_of(count, side=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (count, 3, side, side), generator=generator).to(dtype)
    return list(zip(images, range(count), strict=True))


@given(
    st.integers(1, 5), st.sampled_from([4, 80]), st.booleans(), st.booleans(), st.integers(0, 99)
)
def test_mixup_is_the_formula_and_mix_equals_a_call(count, side, uint8, per_sample, seed):
    samples = samples_of(count, side, torch.uint8 if uint8 else torch.float32)
    x, labels = default_collate(samples)
    collator = MixupCollator(1.0, per_sample=per_sample)
    torch.default_generator.manual_seed(seed)
    batch = mixed, (y, y_partner, lam) = collator(samples)
    torch.default_generator.manual_seed(seed)
    torch.testing.assert_close(collator.mix(x, labels), batch, rtol=0, atol=0)
    lam = torch.as_tensor(lam).view(-1, 1, 1, 1)
    assert (mixed - (lam * x + (1 - lam) * x[y_partner])).abs().max() < (0.501 if uint8 else 1e-3)
    assert mixed.dtype == x.dtype and torch.equal(y, labels)
    assert sorted(y_partner.tolist()) == y.tolist()
    assert torch.equal(x, default_collate(samples)[0])


@given(st.sampled_from([7, 130]), st.booleans(), st.integers(0, 99))
def test_cutmix_lambda_is_the_true_pixel_share(side, per_sample, seed):
    torch.default_generator.manual_seed(seed)
    samples = [(torch.full((1, side, side + 2), float(i)), i) for i in range(3)]
    mixed, (y, partner, lam) = MixupCollator(0, cutmix_alpha=1.0, per_sample=per_sample)(samples)
    pixels = mixed.flatten(1)
    assert ((pixels == y[:, None]) | (pixels == partner[:, None])).all()
    assert torch.allclose((pixels == y[:, None]).float().mean(1), torch.as_tensor(lam), atol=1e-6)


def test_lambda_is_beta_and_prob_is_the_chance_of_mixing():
    torch.manual_seed(0)
    lam = MixupCollator(0.5, prob=0.7, per_sample=True)(samples_of(4000, 1)).targets.lam
    assert (lam == 1).float().mean() == pytest.approx(0.3, abs=0.03)
    assert lam[lam < 1].var() == pytest.approx(0.125, abs=0.01)


def test_mixing_stops_at_the_switch_off_epoch():
    torch.manual_seed(0)
    samples, collator = samples_of(3), MixupCollator(1.0, off_epoch=1)
    assert collator(samples).targets.lam < 1
    collator.set_epoch(1)
    mixed, (y, y_partner, lam) = collator(samples)
    assert lam == 1 and torch.equal(y, y_partner)
    assert torch.equal(mixed, default_collate(samples)[0])


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_soft_and_paired_targets_give_one_loss(count, multi_label):
    samples = samples_of(count)
    if multi_label:
        samples = [(x, (torch.arange(4) <= i).long()) for x, i in samples]
    options = {"label_smoothing": 0.1, "multi_label": multi_label}
    torch.manual_seed(0)
    paired = MixupCollator(1.0, per_sample=True)(samples).targets
    torch.manual_seed(0)
    soft = MixupCollator(1.0, per_sample=True, num_classes=4, **options)(samples).targets
    logits = torch.randn(count, 4)
    expected = mixup_loss(logits, soft, multi_label=multi_label)
    torch.testing.assert_close(mixup_loss(logits, paired, **options), expected)
    assert multi_label or torch.allclose(soft.sum(1), torch.ones(count))


def test_a_label_beyond_the_classes_is_named():
    with pytest.raises(CollateError, match="sample 2 has the label 2"):
        MixupCollator(num_classes=2)(samples_of(3))


@given(st.lists(st.integers(0, 2), min_size=1, max_size=5), st.floats(0, 1), st.integers(0, 4))
def test_soft_targets_of_class_numbers_equal_those_of_one_hot_rows(numbers, lam, shift):
    labels, shift = torch.tensor(numbers), shift % len(numbers)
    expected = soft_targets(torch.eye(3)[labels], 3, shift, lam)
    assert torch.equal(soft_targets(labels, 3, shift, lam), expected)
