name: transposed
