name: maxpool
