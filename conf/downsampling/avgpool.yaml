name: avgpool
