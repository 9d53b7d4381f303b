defaults: [task, _self_]
_target_: pairs.SentencePairs
encoder: google-bert/bert-base-uncased
first: premise
second: hypothesis
label: label
max_length: 256
