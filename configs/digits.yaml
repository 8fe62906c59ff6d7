# Handwritten digits that come with scikit-learn: no download, and done in seconds.
model:
  class_path: src.tasks.Classification
  init_args:
    net: src.nets.CNN
    recipe:
      lr: 3e-3
data:
  class_path: src.data.Digits
  init_args:
    batch_size: 64
trainer:
  max_epochs: 20
