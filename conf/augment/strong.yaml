# As broad as nnU-Net's 2D augmentation, except that left and right organs are never mirrored.
flips: safe
rotation_degrees: 180
zoom: 1.4
stretch: 1.15
elastic: 0.05
gamma: 1.5
contrast: 1.33
brightness: 0.25
noise: 0.15
blur: 0.2
low_resolution: 0.25
soft_labels: true
