"""LoRA through peft. Checkpoints hold the adapter alone, and `pretrained/` has its tokenizer too.

lightning-collate --config-dir examples/lora datamodule=lora model=lora datamodule.path=gsm8k
"""

from peft import LoraConfig, get_peft_model

from lightning_collate import LanguageModel


class LoRA(LanguageModel):
    def __init__(self, base, rank=8, **options):
        super().__init__(weights=base, **options)
        config = LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules="all-linear")
        self.network = get_peft_model(self.network, config)
        self.strict_loading = False  # The frozen weights come from `base`.

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {name: weights[name] for name in weights if "lora_" in name}
