# Fashion-MNIST with a small convolutional net.
model:
  class_path: src.tasks.Classification
  init_args:
    net:
      class_path: src.nets.CNN
      init_args:
        hidden: 256
        dropout: 0.3
    label_smoothing: 0.1
    recipe:
      lr: 8e-3
      weight_decay: 0.15
data:
  class_path: src.data.FashionMNIST
  init_args:
    flip: true
    eval_batch_size: 128  # on a CPU, larger ones take more memory and no less time
trainer:
  max_epochs: 8
