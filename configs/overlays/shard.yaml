# Stack this on a config, with --trainer.devices N: each process holds 1/N of the weights, the gradients
# and the optimiser's state.
trainer:
  strategy:
    class_path: surefit.sharding.Sharded
  inference_mode: false  # FSDP keeps the weights that it gathers, and training could not use those
