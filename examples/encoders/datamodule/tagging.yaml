defaults: [task, _self_]
_target_: tagging.TaggedWords
encoder: google-bert/bert-base-cased
