"""What every other layer is written in: views of arrays, the array libraries, and checked problems."""
