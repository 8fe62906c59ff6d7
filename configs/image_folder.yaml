# Classifies your images, from scratch: --data.path DIR. With few images, finetune.yaml does better.
model:
  class_path: src.tasks.Classification
  init_args:
    net:
      class_path: src.nets.CNN
      init_args:
        channels: [16, 32, 64, 64]
    recipe:
      lr: 3e-3
data:
  class_path: src.data.image_folder.ImageFolder
  init_args:
    batch_size: 32
    shift: 4  # add `flip: true` unless left and right matter, as they do in text
trainer:
  max_epochs: 20
