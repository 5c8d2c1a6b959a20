name: hidy_dice_batch
