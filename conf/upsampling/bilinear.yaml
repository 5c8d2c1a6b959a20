name: bilinear
