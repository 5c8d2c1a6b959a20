rotation_degrees: 25
zoom: 1.2
stretch: 1.15
gamma: 1.6
contrast: 1.4
brightness: 0.3
noise: 0.15
soft_labels: true
