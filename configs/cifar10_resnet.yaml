# CIFAR-10 with ResNet-18. Meant for a GPU.
model:
  class_path: src.tasks.Classification
  init_args:
    net: src.nets.ResNet
    recipe:
      preset: cnn
data:
  class_path: src.data.CIFAR10
  init_args:
    shift: 4
    flip: true
trainer:
  max_epochs: 100
