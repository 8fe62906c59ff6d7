# Classifies your images with a pretrained backbone: --data.path DIR
model:
  class_path: src.tasks.fine_tuning.FineTuning
  init_args:
    net: src.nets.pretrained.Pretrained
    recipe:
      preset: finetune
    frozen_epochs: 2
data:
  class_path: src.data.image_folder.ImageFolder
  init_args:
    batch_size: 16
    flip: true
trainer:
  max_epochs: 5
