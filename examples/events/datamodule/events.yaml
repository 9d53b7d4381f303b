_target_: events.EventData
max_tokens: 4000  # the chained field gives each sample its size
val_fraction: 0.2
num_workers: 0
