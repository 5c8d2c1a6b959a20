name: zero_pad
