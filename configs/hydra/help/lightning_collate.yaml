app_name: lightning-collate
header: ""
footer: ""
template: |-
  lightning-collate: train on variable-size data, in fast and exact batches.

  What to type
    lightning-collate datamodule=seq2seq                      a generated sample; or rnn, mixup, detection, lm
    lightning-collate datamodule=rnn datamodule.path=my.csv   your own file, folder, archive or URL
    lightning-collate mode=inspect datamodule=rnn datamodule.path=my.csv
    lightning-collate ... trainer=ddp                         on every GPU
    lightning-collate ... output_dir=runs/a resume=true       continue a run or a sweep
    lightning-collate mode=test ckpt_path=runs/a/checkpoints/best.ckpt
    lightning-collate mode=predict ckpt_path=runs/a/checkpoints/best.ckpt input=new.txt
    lightning-collate mode=export ckpt_path=runs/a/checkpoints/best.ckpt
    lightning-collate -m datamodule=seq2seq datamodule.max_tokens=2000,4000 seed=1,2

  What there is (group=option; --config-dir adds your own)
    datamodule  rnn, seq2seq, mixup, detection, lm
    model       rnn, seq2seq, mixup, detection, lm; by default the datamodule's
    experiment  surnames, vowels, tatoeba, fashion_mnist, cifar10, flowers, bccd, gsm8k
    trainer     default, ddp
    logger      csv, tensorboard, wandb, mlflow, many_loggers, none; several as [csv,wandb]
    callbacks   early_stopping, ema, lr_monitor, model_summary, default, none; several likewise
    debug       default, fdr, limit, overfit, profiler
    search      optuna

  Keys (key=value), for the options on this command line
  $CONFIG
