_target_: lora.LoRA
base: distilbert/distilgpt2
rank: 8
lr: 0.001
