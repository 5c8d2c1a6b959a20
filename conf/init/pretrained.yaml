name: pretrained
