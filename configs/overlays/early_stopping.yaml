# Stack this on a config: stops when the validation loss has not improved in five validations.
trainer:
  callbacks+:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/loss, patience: 5}
