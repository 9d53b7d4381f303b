defaults: [lm, _self_]
tokenizer: ${model.base}
