name: attention
