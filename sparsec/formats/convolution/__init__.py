"""How a convolution's weight is stored, and the tile of pixels that its indices point into."""
