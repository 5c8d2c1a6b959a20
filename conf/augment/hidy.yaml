# The paper says "random rotations and flips"; these are the ones in the Swin-Unet protocol it follows.
flips: always
quarter_turns: true
rotation_degrees: 20
turn_or_rotate: true
