# Every layer stays as its constructor left it.
name: own
