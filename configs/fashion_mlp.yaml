# Fashion-MNIST with a 784-256-256-10 perceptron.
model:
  class_path: src.tasks.Classification
  init_args:
    net:
      class_path: src.nets.MLP
      init_args:
        dropout: 0.1  # the default of 0.5 underfits in ten epochs
    recipe:
      lr: 3e-3
data:
  class_path: src.data.FashionMNIST
trainer:
  max_epochs: 10
