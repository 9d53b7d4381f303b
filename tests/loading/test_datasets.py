import random

from torch.utils.data import ConcatDataset, Subset

from lightning_collate.loading.datasets import by_sample, leaves


def nested(draw, depth):
    if not depth:
        return [draw.random() for _ in range(draw.randint(1, 6))]
    if draw.random() < 0.5:
        return ConcatDataset([nested(draw, depth - 1) for _ in range(draw.randint(1, 3))])
    inner = nested(draw, depth - 1)
    return Subset(inner, draw.choices(range(-len(inner), len(inner)), k=draw.randint(1, 6)))


def test_leaves_lead_to_the_samples_that_indexing_gives():
    draw = random.Random(0)
    for _ in range(100):
        whole = nested(draw, draw.randint(0, 4))
        samples = [whole[index] for index in range(len(whole))]
        assert by_sample(leaves(whole), list).tolist() == samples
        assert by_sample(leaves(whole, [len(whole) - 1]), list).tolist() == samples[-1:]


def test_a_subclass_that_changes_its_samples_can_be_a_leaf():
    class Doubled(Subset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    whole = Doubled([1, 2], [1])
    assert leaves(whole)[0].dataset == [1, 2]
    assert leaves(whole, unchanged=True)[0].dataset is whole
