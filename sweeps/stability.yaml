# Hidy saw four runs in five collapse. The report counts collapsed runs for each variant.
# His loss may be summed over the batch, as Swin-Unet's is, or by slice, as hidy_dice is.
question: Which losses and normalisation layers keep a run from collapsing?
axes:
  loss: [hidy_dice_batch, hidy_dice, dice, dice_ce, ce]
  model.norm: [none, batch, instance, group]
baseline:
  loss: hidy_dice_batch
  model.norm: none
budgets: [0.25, 1]
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
folds: [0]
