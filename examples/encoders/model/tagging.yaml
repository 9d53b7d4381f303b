_target_: tagging.Tagger
encoder: ${datamodule.encoder}
lr: 5.0e-5
