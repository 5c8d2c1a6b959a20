rotation_degrees: 30
zoom: 1.25
gamma: 1.5
contrast: 1.25
brightness: 0.2
soft_labels: true
