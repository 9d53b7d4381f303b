"""A transformers causal model: pretrained, or a small one from scratch."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_collate.errors import InputError, Setting, require_count
from lightning_collate.extras import import_transformers
from lightning_collate.models.base import (
    WARMUP_STEPS,
    WEIGHT_DECAY,
    ReferenceModel,
    WeightedMean,
    choice,
    warn_if_set,
)
from lightning_collate.models.ragged_transformers import (
    IGNORED,
    in_one_row,
    takes_one_row,
    use_ragged_attention,
)

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
LAYOUT_KEYS = {"attention_mask", "position_ids"}
BATCH_KEYS = {"input_ids", "labels", "use_cache", *LAYOUT_KEYS}
BATCH_KEYS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
SCRATCH_LR, PRETRAINED_LR = 2e-3, 5e-5
USUAL_NEW_TOKENS = 128
HIDDEN_SIZE, LAYERS, HEADS = 128, 2, 4
# These keys of a config could make transformers fetch or run code.
UNSAFE_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


class LanguageModel(ReferenceModel):
    """Trains on the batches of `LanguageModelDataModule`, and generates greedily.

    The loss and its gradient are the mean over the tokens that count, across ranks and accumulated
    batches. It scores `loss` and `perplexity`. `network` is the transformers model.

    Args:
        vocab_size: This and the next three come from the DataModule's `data_info`.
        pad_id: Fills the rows of answers that have ended.
        stop_ids: Each ends an answer.
        max_length: The most tokens of a sample, or of a prompt with its answer.
        weights: A hub name or a folder for `AutoModelForCausalLM`. Remote code is never run. With
            `None`, a small Llama-style model starts from scratch.
        hidden_size: Of the model from scratch. So are the next two.
        layers: Transformer blocks.
        heads: Attention heads.
        gradient_checkpointing: Recompute activations, to save memory.
        dtype: That of the weights, such as `"bfloat16"`.
        attn_implementation: One of transformers', such as `"flash_attention_2"`. By default it is
            `ragged_attention`, where the model needs no more than that.
        max_new_tokens: The longest answer that is generated. By default the DataModule's
            `answer_length`, or else 128.
        lr: By default 5e-5 with `weights`, and 2e-3 without.
        weight_decay: AdamW's.
        warmup_steps: The rate rises in a line over this many optimiser steps.
        decay_epochs: It falls in a line over this many epochs. `None` keeps it level.

    Raises:
        InputError: Without the transformers extra, or for `weights` that cannot be loaded.

    Examples:
        >>> model = LanguageModel(vocab_size=50, hidden_size=16)
        >>> model(input_ids=torch.tensor([[3, 4, 5]])).logits.shape
        torch.Size([1, 3, 50])
    """

    monitor = "val/loss"

    def __init__(
        self,
        *,
        vocab_size: int,
        pad_id: int = 0,
        stop_ids: list[int] | None = None,
        max_length: int = 2048,
        weights: str | None = None,
        hidden_size: int = HIDDEN_SIZE,
        layers: int = LAYERS,
        heads: int = HEADS,
        gradient_checkpointing: bool = False,
        dtype: str = "float32",
        attn_implementation: str | None = None,
        max_new_tokens: int | None = None,
        lr: float | None = None,
        weight_decay: float = WEIGHT_DECAY,
        warmup_steps: int = WARMUP_STEPS,
        decay_epochs: float | None = None,
    ) -> None:
        lr = (PRETRAINED_LR if weights else SCRATCH_LR) if lr is None else lr
        super().__init__(lr, weight_decay, warmup_steps, decay_epochs)
        require_count(hidden_size=hidden_size, layers=layers, heads=heads)
        require_count(max_new_tokens=max_new_tokens)
        self.hparams["weights"] = None  # a checkpoint has them all, so loading it fetches none
        self.pad_id, self.stop_ids, self.max_length = pad_id, list(stop_ids or ()), max_length
        self.max_new_tokens, self.gradient_checkpointing = max_new_tokens, gradient_checkpointing
        self.loss = WeightedMean()
        self._weights_dtype, self._attention = choice("dtype", dtype, DTYPES), attn_implementation
        if not weights:
            network = self._from_scratch(vocab_size, hidden_size, layers, heads)
            self._use(network.to(self._weights_dtype), None)
            return
        warn_if_set(
            "hidden_size", hidden_size, HIDDEN_SIZE, f"with {Setting('weights', of='model')}"
        )
        warn_if_set("layers", layers, LAYERS, f"with {Setting('weights', of='model')}")
        warn_if_set("heads", heads, HEADS, f"with {Setting('weights', of='model')}")
        network = _pretrained(str(weights), self._weights_dtype)
        config = json.loads(network.config.to_json_string(False))
        config["generation_config"] = json.loads(network.generation_config.to_json_string())
        self._use(network, _without_unsafe_keys(config))

    def forward(self, **batch: Any) -> Any:
        return self.network(**batch)

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        loss, tokens = self.token_loss(batch)
        self.log_training_loss(loss, tokens)
        if self._batch_info is None:
            raise InputError("LanguageModel needs one of our loaders, which know a step's tokens")
        return self.scaled(loss)

    def token_loss(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The mean loss over the tokens that count, and their number."""
        inputs, tokens = self._inputs(batch)
        return self(**inputs).loss, tokens

    @torch.compiler.disable
    def _inputs(self, batch: dict[str, Any]) -> tuple[dict[str, Any], Tensor]:
        tokens = (batch["labels"][:, 1:] != IGNORED).sum()
        is_ours = batch.keys() <= BATCH_KEYS and not batch.keys().isdisjoint(LAYOUT_KEYS)
        return in_one_row(batch) if self._takes_one_row and is_ours else batch, tokens

    def _used_outside_forward(self) -> list[torch.nn.Module]:
        return [self.network]  # by `generate`

    def evaluate(self, batch: Any, indices: list[int]) -> None:
        loss, tokens = self.token_loss(batch)
        self.loss.update(loss.float(), tokens)

    def scores(self, split: str) -> dict[str, Any]:
        return {"perplexity": self.loss.compute().exp(), "loss": self.loss}

    def predict_step(self, batch: dict[str, Any]) -> list[Tensor]:
        """Left-padded prompts -> each one's new ids, with the one that stopped it."""
        ids, mask = batch["input_ids"], batch["attention_mask"]
        datamodule = getattr(self._trainer, "datamodule", None)
        most = self.max_new_tokens or getattr(datamodule, "answer_length", None) or USUAL_NEW_TOKENS
        if ids.shape[1] + most <= self.max_length:
            return self._generate(ids, mask, most)
        # One by one, so that a long prompt does not shorten the answers of its batch mates.
        answers = []
        for row, real in zip(ids, mask, strict=True):
            prompt = row[real.bool()][None]
            room = min(most, self.max_length - prompt.shape[1])
            answers += self._generate(prompt, torch.ones_like(prompt), room)
        return answers

    def save_pretrained(self, folder: str | Path, tokenizer: Any = None) -> None:
        """Write what `AutoModelForCausalLM` and `AutoTokenizer` load with `from_pretrained`.

        Args:
            folder: It is made if need be.
            tokenizer: By default that of the DataModule that it was last run with.
        """
        (tokenizer or self.trainer.datamodule.text_tokenizer).save_pretrained(folder)  # type: ignore[attr-defined]
        # transformers loads settings that it refuses to save, such as a temperature with no
        # sampling.
        own = self.network.generation_config
        settings = dict(vars(own))
        try:
            vars(own).update(vars(import_transformers().GenerationConfig()))
            self.network.save_pretrained(folder)
        finally:
            vars(own).update(settings)
        own.to_json_file(Path(folder, "generation_config.json"))

    def export(self, folder: str | Path, datamodule: Any) -> None:
        """For `mode=export`: `save_pretrained`, with this DataModule's tokenizer."""
        self.save_pretrained(Path(folder, "pretrained"), datamodule.text_tokenizer)

    def get_extra_state(self) -> Tensor:
        """A pretrained model's config, so that a checkpoint is enough to build it again."""
        return torch.tensor(
            list(json.dumps(self._config).encode()), dtype=torch.uint8, device="cpu"
        )

    def set_extra_state(self, state: Tensor) -> None:
        config = json.loads(bytes(state.contiguous().tolist()))  # FSDP loads it lazily.
        if config is None or self._config is not None:
            return
        transformers, settings = import_transformers(), _without_unsafe_keys(config)
        generation = settings.pop("generation_config", None)
        try:
            built = transformers.AutoConfig.for_model(**settings)
            network = transformers.AutoModelForCausalLM.from_config(built, trust_remote_code=False)
            if generation:
                network.generation_config = transformers.GenerationConfig.from_dict(generation)
        except (TypeError, ValueError) as error:
            raise InputError(f"the checkpoint's model cannot be built: {error!s:.200}") from error
        self._use(network.to(self.device, self.network.dtype), config)

    def _use(self, network: Any, config: dict[str, Any] | None) -> None:
        self.network, self._config = network.train(self.training), config
        settings = network.generation_config
        own = (
            [settings.eos_token_id]
            if isinstance(settings.eos_token_id, int)
            else settings.eos_token_id or []
        )
        if added := [token for token in self.stop_ids if token not in own]:
            settings.eos_token_id = [*own, *added]
        self._stops = [*own, *added]
        if settings.pad_token_id is None:
            settings.pad_token_id = self.pad_id
        self._takes_one_row = False
        if self._attention is None:
            self._takes_one_row = use_ragged_attention(network) and takes_one_row(network)
        else:
            _set_attention(network, self._attention)
        if self.gradient_checkpointing:
            network.gradient_checkpointing_enable({"use_reentrant": False})

    def _from_scratch(self, vocab_size: int, hidden_size: int, layers: int, heads: int) -> Any:
        if hidden_size % (2 * heads):
            raise InputError(
                f"{Setting('hidden_size', of='model')} must be a multiple of twice the {heads} "
                "heads"
            )
        config = import_transformers().LlamaConfig(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            intermediate_size=3 * hidden_size,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            max_position_embeddings=self.max_length,
            tie_word_embeddings=True,
            bos_token_id=None,
            eos_token_id=self.stop_ids or None,
        )
        return import_transformers().LlamaForCausalLM(config)

    def _generate(self, ids: Tensor, mask: Tensor, most: int) -> list[Tensor]:
        generated = self.network.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=most,
            # The answer is the likeliest one, whatever the model's own settings are.
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
        )[:, ids.shape[1] :]
        is_stop = torch.isin(generated, generated.new_tensor(self._stops))
        kept = is_stop.cumsum(1) - is_stop.long() == 0
        return [row[keep] for row, keep in zip(generated, kept, strict=True)]


def _set_attention(network: Any, name: str) -> None:
    try:
        network.set_attn_implementation(name)
    except (ImportError, ValueError) as error:
        setting = Setting("attn_implementation", name, "model")
        raise InputError(f"{setting}: {' '.join(str(error).split())[:300]}") from error


def _pretrained(weights: str, dtype: torch.dtype) -> Any:
    folder = Path(weights).expanduser()
    loader = import_transformers().AutoModelForCausalLM
    try:
        return loader.from_pretrained(
            folder if folder.exists() else weights, trust_remote_code=False, dtype=dtype
        )
    except Exception as error:  # the hub, the files and the library each have their own
        raise InputError(
            f"{Setting('weights', weights, of='model')} could not be loaded as a causal model's "
            f"folder or hub name: {' '.join(str(error).split())[:300]}"
        ) from error


def _without_unsafe_keys(config: Any) -> Any:
    if isinstance(config, list):
        return [_without_unsafe_keys(item) for item in config]
    if not isinstance(config, dict):
        return config
    return {
        key: _without_unsafe_keys(value)
        for key, value in config.items()
        if not key.startswith("_") and key not in (*UNSAFE_KEYS, "name_or_path")
    }
