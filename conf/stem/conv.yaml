name: conv
