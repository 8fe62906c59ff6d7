# Predicts a number from a table: --data.path FILE --data.target COLUMN
model:
  class_path: src.tasks.tables.TableRegression
  init_args:
    net: src.nets.table_net.TableNet
    recipe:
      lr: 5e-3
data:
  class_path: src.data.table.Table
  init_args:
    regression: true
trainer:
  max_epochs: 25
