name: hidy_dice
