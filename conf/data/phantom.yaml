name: phantom
