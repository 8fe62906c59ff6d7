# Generates digits. For your own images: --data src.data.image_folder.ImageFolder --data.path DIR
model:
  class_path: src.tasks.gan.GAN
  init_args:
    net: src.nets.gan_pair.GANPair
    recipe:
      preset: gan
      lr: 2e-3
data:
  class_path: src.data.Digits
  init_args:
    batch_size: 64
    val_share: 0
trainer:
  max_epochs: 150
