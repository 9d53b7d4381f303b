"""The results for each class agree with scikit-learn's and pycocotools'."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_collate import Detector
from lightning_collate.models.class_results import NO_CLASS, classified

metrics = pytest.importorskip("sklearn.metrics")


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(1, 30), st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_classification_agrees_with_scikit_learn(seed, rows, several):
    rng = np.random.default_rng(seed)
    truth, guess = rng.random((2, rows, 5)) < 0.4 if several else rng.integers(0, 5, (2, rows))
    losses = rng.random(rows)
    results = classified(np.arange(rows), truth, guess, losses)
    scores, averages = results.scores(), results.averages()
    present = np.flatnonzero((truth | guess).any(0)) if several else np.union1d(truth, guess)
    assert list(scores) == present.tolist()
    if not scores:
        return
    options = {"labels": present, "zero_division": 0}
    expected = metrics.precision_recall_fscore_support(truth, guess, **options)
    np.testing.assert_allclose([list(s.values()) for s in scores.values()], np.transpose(expected))
    macro = metrics.precision_recall_fscore_support(truth, guess, average="macro", **options)[:3]
    micro = metrics.f1_score(truth, guess, average="micro", **options)
    assert list(averages.values()) == pytest.approx([*macro, micro])
    if not several:
        matrix = [[results.confusions[a, b] for b in present] for a in present]
        assert matrix == metrics.confusion_matrix(truth, guess).tolist()
    wrong = [n for n in np.argsort(-losses) if np.any(truth[n] != guess[n])]
    assert [error.sample for error in results.errors] == wrong


def scored(found, truths):
    detector = Detector(num_classes=6, min_size=32)
    detector.predict_step = lambda batch: found
    detector.evaluate((None, truths), list(range(len(found))))
    return detector.scores("test"), detector.class_results["test"]


def test_average_precision_agrees_with_pycocotools():
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    torch.manual_seed(0)
    found, truths, objects, detections = [], [], [], []
    for image in range(8):
        corners = torch.rand(6, 2) * 80
        boxes, labels = torch.cat([corners, corners + 20], 1), torch.tensor([1, 2, 4, 1, 2, 4])
        truths.append({"boxes": boxes, "labels": labels, "iscrowd": (torch.rand(6) < 0.1).long()})
        guessed = torch.where(torch.rand(6) < 0.3, torch.randint(1, 6, (6,)), labels)
        found.append(
            {"boxes": boxes + torch.randn(6, 4) * 2, "labels": guessed, "scores": torch.rand(6)}
        )
        for side, listed in ((truths[-1], objects), (found[-1], detections)):
            for n, (left, top, right, bottom) in enumerate(side["boxes"].tolist()):
                box = {"bbox": [left, top, right - left, bottom - top], "area": 400}
                box |= {
                    "id": len(listed) + 1,
                    "image_id": image,
                    "category_id": int(side["labels"][n]),
                }
                key = "scores" if side is found[-1] else "iscrowd"
                listed.append(box | {key.removesuffix("s"): side[key][n].item()})
    truth = coco.COCO()
    truth.dataset = {"info": {}, "annotations": objects, "images": [{"id": n} for n in range(8)]}
    truth.dataset["categories"] = [{"id": n} for n in range(1, 6)]
    truth.createIndex()
    scores, results = scored(found, truths)
    for label in (1, 2, 4):
        peer = COCOeval(truth, truth.loadRes(detections), "bbox")
        peer.params.catIds = [label]
        peer.evaluate(), peer.accumulate(), peer.summarize()
        ours = results.scores()[label - 1]
        assert [ours["ap"], ours["ap_50"]] == pytest.approx(peer.stats[:2], abs=1e-6)
    assert list(results.extra["ap"]) == [0, 1, 3]
    assert results.averages()["macro_ap"] == pytest.approx(scores["map"], abs=1e-6)


def test_box_confusions_count_misses_and_false_alarms_but_not_crowds():
    objects = torch.tensor([[0.0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9], [0, 20, 90, 90]])
    truth = {
        "boxes": objects,
        "labels": torch.tensor([1, 1, 2, 1]),
        "iscrowd": torch.arange(4) // 3,
    }
    boxes = torch.cat([objects[[0, 0, 1, 2]], torch.tensor([[5.0, 30, 9, 39]])])
    found = {"boxes": boxes, "labels": torch.tensor([1, 1, 2, 2, 1])}
    _, results = scored([found | {"scores": torch.tensor([0.9, 0.8, 0.7, 0.1, 0.9])}], [truth])
    assert results.confusions == {(0, 0): 1, (0, 1): 1, (NO_CLASS, 0): 1, (1, NO_CLASS): 1}
    assert [(error.sample, error.severity) for error in results.errors] == [(0, 3)]
    nothing = {"boxes": boxes[:0], "labels": truth["labels"][:0], "scores": torch.zeros(0)}
    assert scored([nothing], [truth])[1].averages()["macro_recall"] == 0
