# Fashion-MNIST with a small convolutional net.
model:
  class_path: src.tasks.Classification
  init_args:
    net: src.nets.CNN
    recipe:
      lr: 5e-3
data:
  class_path: src.data.FashionMNIST
  init_args:
    flip: true
trainer:
  max_epochs: 8
