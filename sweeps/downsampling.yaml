question: Does max pooling beat strided convolutions?
axes:
  downsampling: [maxpool, conv, conv_channel]
