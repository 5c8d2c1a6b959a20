name: orthogonal
