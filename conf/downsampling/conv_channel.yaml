name: conv_channel
