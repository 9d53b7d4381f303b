"""Whether a score is better when it is lower or higher, as far as its name says."""

import re

LOWER = """
    error errors err mae mse rmse rmsle msle mape smape wmape mase rae rse crps l1 l2 epe ade fde
    wer cer ter mer wil eer der fpr fnr perplexity ppl nll ce bce xent entropy crossentropy bpb bpc
    bpd ece brier fid kid lpips distance dist divergence kl kld hausdorff hamming cost regret
"""
HIGHER = """
    acc accuracy f1 fbeta precision recall specificity sensitivity auc auroc auprc ap map mar iou
    miou jaccard dice bleu chrf rouge meteor r2 mcc kappa correlation corr pearson spearman psnr
    ssim snr sdr ndcg mrr em match reward likelihood
"""
MODES = dict.fromkeys(LOWER.split(), "min") | dict.fromkeys(HIGHER.split(), "max")


def mode_by_name(score: str) -> str | None:
    """`"min"`, `"max"`, or `None` if the name does not say.

    Its last known word decides. What follows an `at` is a condition, as in `fpr_at_95_recall`.

    >>> [mode_by_name(name) for name in ("val/WordErrorRate", "val/error_f1", "val/mine")]
    ['min', 'max', None]
    """
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|[\W_]", " ", score).lower()
    if re.search(r"(?<!\bg)loss|\bneg.*likelihood", spaced):  # a gloss is no loss
        return "min"
    if re.search(r"\bneg (mean|median|root|brier)\b", spaced):  # scikit-learn's negated errors
        return "max"
    for word in reversed(spaced.partition(" at ")[0].split()):
        if mode := MODES.get(word) or MODES.get(word.rstrip("0123456789")):
            return mode
    return "min" if "gloss" in spaced else None  # by itself, a generator's loss
