_target_: pairs.PairClassifier
encoder: ${datamodule.encoder}
lr: 5.0e-5
