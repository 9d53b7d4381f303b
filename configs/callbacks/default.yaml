defaults:
  - early_stopping
  - model_summary
