name: dice_ce
