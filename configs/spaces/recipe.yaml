# A search space, for sweep --space. Each key is a flag, with a range or a list of choices.
model.recipe.lr: {low: 1e-4, high: 3e-2, log: true}
model.recipe.weight_decay: {low: 1e-3, high: 0.3, log: true}
data.batch_size: [32, 64, 128]
