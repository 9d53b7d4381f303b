# Needs the `mlflow` extra. Add any other argument of MLFlowLogger with a +.
mlflow:
  _target_: lightning.pytorch.loggers.MLFlowLogger
  tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///${hydra:runtime.output_dir}/mlflow.db}
  experiment_name: lightning-collate
  run_name: null
  tags: null
